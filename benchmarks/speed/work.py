"""The checkpoints and data that every contender trains on."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.chats import write_chats
from benchmarks.speed.trial import WARM_UP_STEPS, Trial
from tests.support.checkpoints import make_checkpoint
from vlmkit.base.files import read_json
from vlmkit.models.family import read_architecture
from vlmkit.resolve.settle import settle
from vlmkit.verification.fixture import write_model
from vlmkit.weights.table import pieces

MODES = ("full", "frozen tower", "LoRA")


@dataclass(frozen=True)
class Work:
    on_gpu: bool
    models: tuple[str, ...]  # Kinds of `small` checkpoint, or recipes at their real shapes.
    seq_length: int
    per_step: int
    timed_steps: int
    median_characters: int
    longest_side: int
    loss_tolerance: float  # Relative, on the first step.


CPU = Work(False, ("qwen3_vl", "qwen3_vl_moe", "llama4", "mllama"), 2048, 8, 2, 110, 640, 1e-4)
GPU = Work(True, ("qwen3_vl_2b", "qwen3_vl_8b", "llama4_omni_8b"), 8192, 32, 4, 600, 1024, 1e-2)


def model_folder(folder: Path, name: str) -> Path:
    """Random weights, which cost what trained ones do."""
    if not (model := folder / name).exists():
        if name in CPU.models:
            make_checkpoint(name, model, "small")
        else:
            write_model(settle([f"recipe={name}", "model.pretrained=null", "parallel=single"]), model)
    return model


def trial_of(work: Work, folder: Path, name: str, mode: str) -> Trial:
    """LoRA goes on the decoder's linears but for routed experts, where peft would build each whole update."""
    model, data, steps = model_folder(folder, name), folder / "data" / "chats.jsonl", WARM_UP_STEPS + work.timed_steps
    if not data.exists():
        write_chats(data.parent, (steps + 1) * work.per_step, work.per_step, work.median_characters, work.longest_side)
    architecture = read_architecture(read_json(model / "config.json"))
    weights, as_loaded = architecture.weights.values(), architecture.transformers_name
    tower = [as_loaded(name) for weight in weights if weight.part == "vision" for name in weight.published]
    linears = [
        module for each in weights if each.part == "language" and each.split != "expert" for module in pieces(each)
    ]
    return Trial(
        model=str(model),
        data=str(data),
        out=str(folder / "trial"),
        mode=mode,
        frozen=tower if mode == "frozen tower" else [],
        targets={module: as_loaded(module) for module in linears},
        on_gpu=work.on_gpu,
        seq_length=work.seq_length,
        steps=steps,
        per_step=work.per_step,
    )
