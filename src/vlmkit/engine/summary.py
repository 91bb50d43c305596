"""The few lines that a run prints before its first step."""

import re
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

from vlmkit.base.text import counted, shown
from vlmkit.config.objectives import DistillKeys, method_of, objective_keys
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.inputs import warning_of_few_steps
from vlmkit.engine.throughput import expected_seconds, step_flops
from vlmkit.job.job import Job
from vlmkit.job.second_model import is_own_reference
from vlmkit.job.sources import PARTS, named_parts, part_sources
from vlmkit.planning.search import as_words
from vlmkit.resolve.parts import TOKENIZER_NOTE
from vlmkit.weights.table import BLOCK, pieces

_MANY_IMAGE_TOKENS = 1024  # In a sample.
_TELLING_CHOICES = ("freeze.", "optim.", "train.", "data.seq_length")


def model_lines(job: Job, checkpoint: Path | None, backend_reason: str) -> list[tuple[str, str]]:
    config, model, layout = job.config, job.config.model, job.layout
    scale = " (scale=tiny)" if config.scale == "tiny" else ""
    device = "GPU" if config.launcher.accelerator == "cuda" else "CPU rank"
    return [
        ("Model", f"{config.name}{scale}: {job.architecture.title}, {job.architecture.parameters:,} parameters"),
        *_weight_lines(job, checkpoint),
        *([("LoRA", _adapters(job))] if job.adapters else []),
        *_four_bits(job),
        *_left_random(job),
        ("Processor", _processor(job)),
        ("Layout", f"{layout.world} {device}{'s' if layout.world > 1 else ''}, {layout}, {config.train.precision}"),
        ("Backend", f"{model.backend} ({backend_reason})"),
        *_missing_kernels(job),
    ]


def objective_lines(job: Job) -> list[tuple[str, str]]:
    if not (keys := objective_keys(job.config)):
        return []
    values = {name: value for name, value in vars(keys).items() if value is not None and name != keys.source_key}
    words = (re.sub("[ ']", "", f"{name}={value}") for name, value in values.items())
    lines = [("Objective", f"{method_of(job.config)}: {' '.join(words)}")]
    source = shown(keys.source or "") if job.config.second_model else "fresh weights, as this is a rehearsal"
    if isinstance(keys, DistillKeys):
        lines.append(("Teacher", source))
    elif values["beta"]:
        kept = "held in memory" if job.second else "whose log-probabilities are taken once"
        other = f"{source if keys.source else 'the starting weights'}, {kept}"
        lines.append(("Reference", "the model with its adapters off" if is_own_reference(job) else other))
    if not isinstance(keys, DistillKeys) and any(each.repeats_prompts for each in job.architecture.decoder.sublayers):
        lines.append(("", "answers share their prompt, but for the delta rule, which repeats it for each"))
    return lines


def _missing_kernels(job: Job) -> list[tuple[str, str]]:
    extras = {each.extra for each in job.architecture.decoder.sublayers if each.extra and not find_spec(each.extra)}
    if not extras or job.config.launcher.accelerator != "cuda":
        return []
    return [("Warning", f"some layers run in plain torch, slowly; pip install 'vlmkit[{','.join(sorted(extras))}]'")]


def _weight_lines(job: Job, checkpoint: Path | None) -> list[tuple[str, str]]:
    model, fresh = job.config.model, f"fresh, from seed {job.config.train.seed}"
    lines = [("Weights", shown(checkpoint))] if checkpoint else []
    if named_parts(model):
        sources = part_sources(model)
        return lines + [
            (
                part.title(),
                f"from {shown(sources[part].name)}" if part in sources else f"began {fresh}" if lines else fresh,
            )
            for part in PARTS
        ]
    if checkpoint:
        return lines + ([("Base", shown(model.pretrained))] if job.adapters and model.pretrained else [])
    return [("Weights", shown(model.pretrained) if model.pretrained else fresh)]


def _adapters(job: Job) -> str:
    peft, names = job.config.peft, dict.fromkeys(adapter.module.rsplit(".", 1)[-1] for adapter in job.adapters)
    whole = f"; trained whole: {', '.join(peft.modules_to_save)}" if peft.modules_to_save else ""
    return f"{len(job.adapters):,} adapters of rank {peft.rank}, alpha {peft.alpha:g}, on {', '.join(names)}{whole}"


def _four_bits(job: Job) -> list[tuple[str, str]]:
    if job.config.peft.method != "qlora":
        return []
    table, held = job.architecture.weights, sum(each.size for each in job.quantized.values())
    odd = sum(1 for key in job.frozen if pieces(table[key]) and key not in job.quantized)
    left = f"; not {counted(odd, 'linear')} whose inputs are no multiple of {BLOCK}" if odd else ""
    return [("4 bits", f"{held:,} parameters of frozen linears, in NF4 with double quantization{left}")]


def _left_random(job: Job) -> list[tuple[str, str]]:
    sources, table = part_sources(job.config.model), job.architecture.weights
    learning = {weight.part for key, weight in table.items() if key not in job.frozen}
    if not (job.adapters and sources and (parts := [part for part in PARTS if part not in {*sources, *learning}])):
        return []
    return [("Warning", f"LoRA leaves the fresh {' and '.join(parts)} weights as drawn; see peft.modules_to_save")]


def _processor(job: Job) -> str:
    model = job.config.model
    names = {part: shown(source.name) for part, source in part_sources(model).items()}
    text, images = shown(model.processor) if model.processor else names.get("language"), names.get("vision")
    if change := (model.architecture or {}).get(TOKENIZER_NOTE):
        return f"the tokenizer of {text}, with {change}"
    if model.processor or text == images:
        return text or "built in, with a byte-level tokenizer"
    return f"{f'the tokenizer of {text}' if text else 'a byte-level tokenizer'}; images as in {images or 'the recipe'}"


def outlook(job: Job, data: ChatData, step: int) -> list[tuple[str, str]]:
    """`step` is the one that the run resumes from."""
    config, steps, batch = job.config, data.total_steps, job.config.train.global_batch
    plural = "s" if batch > 1 else ""
    rows = f"row{plural} of up to {config.data.seq_length:,} tokens" if config.data.pack else f"sample{plural}"
    lines = [("Run", f"{counted(steps, 'step')} of {batch} {rows}, in {shown(job.run.path)}")]
    if config.scale == "tiny":
        return lines
    if config.chosen:
        lines = [*_chosen(job), *lines, ("Time", _time(job, data, steps - step)), *_large_images(data)]
    if warning := warning_of_few_steps(config, steps):
        lines.append(("Warning", warning))
    return lines


def _chosen(job: Job) -> list[tuple[str, str]]:
    values = {key: attrgetter(key)(job.config) for key in job.config.chosen if key.startswith(_TELLING_CHOICES)}
    values.pop("train.val_at_start", None)  # The validation speaks for itself.
    words = as_words(dict(sorted((key, value) for key, value in values.items() if value)))
    return [("Chosen", " ".join(words))] if words else []


def _time(job: Job, data: ChatData, steps_left: int) -> str:
    minutes = expected_seconds(job, step_flops(data) * steps_left) / 60
    if minutes < 1.5:
        return "a minute or so of training"
    length = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
    return f"about {length} of training, from its FLOPs"


def _large_images(data: ChatData) -> list[tuple[str, str]]:
    assert data.train_corpus
    limits, tokens = data.job.config.data, data.train_corpus.image_tokens()[:, 0].mean()
    if tokens < _MANY_IMAGE_TOKENS or limits.max_image_tokens or limits.max_pixels:
        return []
    return [("", f"images take {tokens:,.0f} tokens a sample; data.max_image_tokens lowers that, and the time with it")]
