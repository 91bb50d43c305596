"""The checkpoints and data that every trainer trains on."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.speed.chats import write_chats, write_prompts
from benchmarks.speed.race import WARM_UP_STEPS
from benchmarks.speed.trial import Trial
from tests.support.checkpoints import make_checkpoint
from vlmkit.base.files import read_json
from vlmkit.models.family import read_architecture
from vlmkit.resolve.settle import settle
from vlmkit.verification.fixture import write_model
from vlmkit.weights.table import pieces

MODES = ("full", "frozen tower", "LoRA")


@dataclass(frozen=True)
class Work:
    peers: tuple[str, ...] = ("transformers",)
    mode: str = "full"
    published: str | None = None  # A hub id. Without one, weights are random, which cost what trained ones do.
    on_gpu: bool = False
    seq_length: int = 2048
    per_step: int = 8
    epochs: int = 1
    median_characters: int = 110
    longest_side: int = 640
    loss_tolerance: float = 1e-4
    objective: str = "sft"


SMALL = Work(peers=("transformers", "ms-swift"))
REAL_SHAPE = replace(
    SMALL, on_gpu=True, seq_length=8192, per_step=32, median_characters=600, longest_side=1024, loss_tolerance=1e-2
)
SMOLVLM = Work(mode="LoRA", published="HuggingFaceTB/SmolVLM-256M-Instruct", per_step=2, epochs=3)

# Each trainer draws other answers, so only the losses of DPO can be compared.
DRAWING = Work(peers=("TRL",), loss_tolerance=math.inf)

# By the kind of `small` checkpoint, with any variant after a colon, or, for a GPU, by the recipe.
MODELS = {
    "qwen3_vl": SMALL,
    "qwen3_vl_moe": SMALL,
    "llama4": SMALL,
    "mllama": SMALL,
    "qwen3_5": Work(),
    "qwen3_5_moe": Work(),
    "gemma4": Work(),
    "gemma4_e": Work(),
    "gemma4_moe": Work(),
    "smolvlm_256m": SMOLVLM,
    "smolvlm_256m:qlora": replace(SMOLVLM, mode="QLoRA", epochs=1),
    "qwen3_vl:dpo": Work(peers=("TRL",), objective="dpo", mode="LoRA", per_step=4),
    "qwen3_vl:grpo": replace(DRAWING, objective="grpo", per_step=2),
    "qwen3_vl:distill": replace(DRAWING, objective="distill"),
    "qwen3_vl_2b": REAL_SHAPE,
    "qwen3_vl_8b": REAL_SHAPE,
    "llama4_omni_8b": REAL_SHAPE,
}


def _write_model(name: str, work: Work, model: Path) -> None:
    if work.published:
        _link_with_one_tile(work.published, model)
    elif work.on_gpu:
        write_model(settle([f"recipe={name}", "model.pretrained=null", "parallel=single"]), model)
    else:
        make_checkpoint(name, model, "small")


def _link_with_one_tile(hub_id: str, model: Path) -> None:
    """SmolVLM's processor would enlarge each image to 13 or 17 tiles, of 200 GFLOP each."""
    source = Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    images = read_json(source / "preprocessor_config.json")
    model.mkdir()
    (model / "preprocessor_config.json").write_text(json.dumps(images | {"size": images["max_image_size"]}))
    for file in source.iterdir():
        if not (model / file.name).exists():
            (model / file.name).symlink_to(file.resolve())


def _write_steps(work: Work, folder: Path, pairs: int) -> tuple[Path, int]:
    """Each pair has new samples, which it goes over once in each epoch. Some loaders read one step ahead."""
    repeats = [1] * WARM_UP_STEPS + [work.epochs] * pairs + [1]
    if work.objective != "sft":
        return write_prompts(folder, len(repeats) * work.per_step, work.longest_side, work.objective == "dpo"), len(
            repeats
        )
    data = write_chats(folder, len(repeats) * work.per_step, work.per_step, work.median_characters, work.longest_side)
    lines = data.read_text().splitlines(keepends=True)
    steps = ("".join(lines[start : start + work.per_step]) for start in range(0, len(lines), work.per_step))
    data.write_text("".join(step * times for step, times in zip(steps, repeats, strict=True)))
    return data, sum(repeats)


def trial_of(name: str, work: Work, folder: Path, pairs: int) -> Trial:
    """LoRA goes on the decoder's linears but for routed experts, where peft would build each whole update."""
    name, teacher = name.partition(":")[0], folder / "teacher"
    if not (model := folder / name).exists():
        _write_model(name, work, model)
    if work.objective == "distill" and not teacher.exists():
        make_checkpoint(name, teacher, "small", seed=1)
    data, steps = _write_steps(work, folder / "data", pairs)
    architecture = read_architecture(read_json(model / "config.json"))
    weights, as_loaded = architecture.weights.values(), architecture.transformers_name
    tower = [as_loaded(name) for weight in weights if weight.part == "vision" for name in weight.published]
    linears = [
        module for each in weights if each.part == "language" and each.split != "expert" for module in pieces(each)
    ]
    return Trial(
        model=str(model),
        data=str(data),
        out=str(folder),
        mode=work.mode,
        frozen=tower if work.mode == "frozen tower" else [],
        targets={module: as_loaded(module) for module in linears},
        on_gpu=work.on_gpu,
        seq_length=work.seq_length,
        steps=steps,
        per_step=work.per_step,
        epochs=work.epochs,
        objective=work.objective,
        teacher=str(teacher),
    )
