"""An export's model card, and its notes on other programs, which the terminal shows too.

It lists settings by name and sources by their last name, so it holds no path or secret.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from vlmkit.config.schema import Config, ModelConfig
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.paths import is_hub_dataset
from vlmkit.export.adapter import PeftPlan
from vlmkit.export.request import ExportRequest, lineage
from vlmkit.job.job import Job
from vlmkit.job.sources import SOURCE_KEYS, WEIGHT_KEYS, is_hub_id, source_of
from vlmkit.weights.table import pieces

Note = tuple[str, str]  # "Note" or "Warning", and the text.

SQUARE_EXPERTS: Note = (
    "Warning",
    "transformers 5 would misread the square expert matrices in the published layout, so experts are written as it "
    "holds them, [experts, outputs, inputs]; transformers 4, vLLM and SGLang expect the published one",
)
MERGED_FOUR_BITS: Note = (
    "Note",
    "the adapters are merged into the base as it was trained with, rounded to 4 bits, and not into the published one",
)
ON_FOUR_BITS: Note = (
    "Note",
    "the adapter was trained on the base in 4 bits; to load it so, pass quantization_config=BitsAndBytesConfig("
    'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)',
)
OTHER_FOUR_BITS: Note = (
    "Note",
    "in this model transformers quantizes other linears than vlmkit does, so only a merged export is what was trained",
)
_IMAGE_SIZES = ((32, 32), (2048, 8192), (8192, 8192))  # From a thumbnail to more than any processor keeps.
_SETTINGS = {
    "train": ("global_batch", "precision", "seed"),
    "optim": ("lr", "vision_lr", "projector_lr", "schedule", "warmup", "weight_decay", "clip"),
    "data": ("seq_length", "pack", "min_pixels", "max_pixels", "max_image_tokens", "video_fps", "video_max_frames"),
    "freeze": ("language", "vision", "projector", "patterns", "except_patterns"),
    "peft": ("method", "rank", "alpha", "dropout", "targets", "modules_to_save"),
}
_LOAD_MODEL = """\
from transformers import AutoModelForImageTextToText, AutoProcessor

folder = {folder!r}
model = AutoModelForImageTextToText.from_pretrained(folder)
processor = AutoProcessor.from_pretrained(folder)
"""
_LOAD_ADAPTER = """\
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

folder = {folder!r}
adapter = PeftConfig.from_pretrained(folder)
base = AutoModelForImageTextToText.from_pretrained(adapter.base_model_name_or_path, revision=adapter.revision)
model = PeftModel.from_pretrained(base, folder)
processor = AutoProcessor.from_pretrained(folder)
"""


def model_notes(job: Job, encoder: ChatTaskEncoder) -> Iterator[Note]:
    if budget := job.config.data.max_image_tokens:
        yield from _budget_notes(budget, encoder)
    if job.config.model.capacity_factor:
        yield "Note", "other programs ignore model.capacity_factor, and give experts all their tokens"
    if feature := job.architecture.beyond_transformers:
        yield "Warning", f"transformers' model has no {feature}, so only vlmkit runs this export rightly"
    yield from (("Warning", text) for text in job.architecture.serving_warnings())


def _budget_notes(budget: int, encoder: ChatTaskEncoder) -> Iterator[Note]:
    costs = {encoder.image_cost(encoder.image_grid(size, None)) for size in _IMAGE_SIZES}
    if len(costs) == 1:  # Training could not scale any image down either.
        return
    larger = "images" if max(costs) > budget else "a sample of several images"
    limit = f"data.max_image_tokens={budget} is for a whole sample and a processor's limit for each image"
    yield "Note", f"{limit}, so it may keep {larger} larger than training did"


def four_bit_notes(job: Job) -> Iterator[Note]:
    """For an adapter on the published base."""
    yield ON_FOUR_BITS
    linears = (each for each in job.architecture.weights.values() if pieces(each))
    if any((each.key in job.quantized) == (each.split == "expert") for each in linears):
        yield OTHER_FOUR_BITS


def adapter_notes(job: Job, plan: PeftPlan) -> Iterator[Note]:
    merge = "to serve with them, export without --adapter"
    if parts := sorted({adapter.base.part for adapter in job.adapters} - {"language"}):
        where = " and the ".join("tower" if part == "vision" else part for part in parts)
        yield "Warning", f"by default vLLM and SGLang drop or refuse the adapters on the {where}; {merge}"
    if plan.whole:
        yield "Warning", f"vLLM and SGLang do not load an adapter's modules_to_save; {merge}"


def model_card(job: Job, request: ExportRequest, step: int, notes: Sequence[Note]) -> str:
    config, folder = job.config, request.out.resolve().name
    what = "A LoRA adapter for a" if request.adapter else "A"
    merged = ", with LoRA merged into its weights" if job.adapters and not request.adapter else ""
    load = _LOAD_ADAPTER if request.adapter else _LOAD_MODEL
    only_ours = job.architecture.beyond_transformers
    command = f"vlmkit generate {shlex.quote(folder)} --image photo.jpg --prompt 'What is this?'"
    blocks = [
        f"---\n{_yaml(_metadata(config.model, request.adapter))}---",
        f"# {_literal(folder)}",
        f"{what} {job.architecture.title} model of {job.architecture.parameters:,} parameters, "
        f"trained with vlmkit up to step {step:,}{merged}.",
        _fenced("sh", command + "\n") if only_ours else _fenced("python", load.format(folder=folder)),
        *(f"**{label}:** {text}." for label, text in notes),
        "## Base",
        "\n".join(_base_lines(config.model)) or "None: it started from random weights.",
        "## Data",
        "\n".join(_data_lines(config)),
        "## Settings",
        _fenced("yaml", _yaml(_settings(config))),
        "## Figures",
        _fenced("yaml", _yaml(_figures(job, step))),
    ]
    return "\n\n".join(blocks) + "\n"


def _metadata(model: ModelConfig, is_adapter: bool) -> dict[str, Any]:
    """What the hub reads."""
    sources = (getattr(stage, key) for stage in lineage(model) for key in WEIGHT_KEYS)
    bases = list(dict.fromkeys(source for source in sources if is_hub_id(source)))
    metadata = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "image-text-to-text"}
    return metadata | {"tags": ["vlmkit"]} | ({"base_model": bases} if bases else {})


def _base_lines(model: ModelConfig) -> Iterator[str]:
    for earlier, stage in enumerate(lineage(model)):
        for source in (source_of(stage, key) for key in SOURCE_KEYS if getattr(stage, key)):
            name = _literal(source.name) if is_hub_id(source.name) else f"the local folder {_last_name(source.name)}"
            at = f" at revision {_literal(source.revision)}" if source.revision else ""
            yield f"- `{source.key}`{' of an earlier run' if earlier else ''}: {name}{at}"


def _data_lines(config: Config) -> Iterator[str]:
    data = config.data
    if data.train:
        yield f"- Training: {_last_name(data.train)}"
    elif data.blend:
        yield from (f"- Training: {_last_name(path)}, weight {_literal(weight)}" for path, weight in data.blend.items())
    else:
        yield "- Training: the demo set of handwritten digits"
    if data.val_fraction:
        yield f"- Validation: {100 * data.val_fraction:g}% of that, held out"
    elif data.val:
        yield f"- Validation: {_last_name(data.val)}"


def _settings(config: Config) -> dict[str, Any]:
    settings = {}
    for group, names in _SETTINGS.items():
        values = {name: getattr(getattr(config, group), name) for name in names}
        if group != "peft" or config.peft.method != "none":
            settings[group] = {name: value for name, value in values.items() if value not in (None, [])}
    return settings


def _figures(job: Job, step: int) -> dict[str, Any]:
    """Those of the exported step, and of the last validation up to it."""
    lines = [line for line in job.run.read_metrics() if line["step"] <= step]
    figures: dict[str, Any] = {"step": step}
    if steps := [line for line in lines if "loss" in line]:
        figures |= {f"{name}_seen": sum(line.get(name) or 0 for line in steps) for name in ("samples", "tokens")}
        figures |= {"first_loss": _rounded(steps[0]["loss"]), "last_loss": _rounded(steps[-1]["loss"])}
    if validations := [line for line in lines if "val_loss" in line]:
        last = validations[-1]
        figures["val_step"] = last["step"]
        figures |= {name: _rounded(value) for name, value in last.items() if name.startswith("val_")}
    return figures


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _last_name(path: str) -> str:
    return _literal(path if is_hub_dataset(path) else Path(path).name)


def _literal(value: object) -> str:
    """A code span on one line, in which neither Markdown nor HTML has any effect."""
    text = "".join(character if character.isprintable() else " " for character in str(value))
    ticks = "`" * (_most_backticks(text) + 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _fenced(language: str, text: str) -> str:
    fence = "`" * max(3, _most_backticks(text) + 1)
    return f"{fence}{language}\n{text}{fence}"


def _most_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False)
