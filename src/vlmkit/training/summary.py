"""The few lines that a run prints before its first step."""

from pathlib import Path

from vlmkit.planning.job import Job


def shown(path: Path | str) -> str:
    """A path as short as it can be typed here."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else str(path)


def model_lines(job: Job, checkpoint: Path | None, backend_reason: str) -> list[tuple[str, str]]:
    config, model, layout = job.config, job.config.model, job.layout
    scale = " (scale=tiny)" * (config.scale == "tiny")
    weights, processor = checkpoint or model.pretrained, model.processor or model.pretrained
    device = "GPU" if config.launcher.accelerator == "cuda" else "CPU rank"
    return [
        ("Model", f"{config.name}{scale}: {job.architecture.title}, {job.architecture.parameters:,} parameters"),
        ("Weights", shown(weights) if weights else f"fresh, from seed {config.train.seed}"),
        ("Processor", shown(processor) if processor else "built in, with a byte-level tokenizer"),
        ("Layout", f"{layout.world} {device}{'s' * (layout.world > 1)}, {layout}, {config.train.precision}"),
        ("Backend", f"{model.backend} ({backend_reason})"),
    ]


def table(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<11}{text}" for label, text in lines)
