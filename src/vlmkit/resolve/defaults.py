"""The keys that vlmkit sets: a fine-tune's without a recipe, `train.global_batch=auto`, and those of `scale=tiny`.

docs/configuration.md gives the rules. Each `choose_` settles those of `config.choose` that it has the facts for.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmkit.config.files import typed_path
from vlmkit.config.keys import FIELDS, with_keys
from vlmkit.config.objectives import method_of, objective_keys, wanted_by
from vlmkit.config.schema import Config
from vlmkit.data.splits import held_out_bound
from vlmkit.job.sources import SOURCE_KEYS, part_sources
from vlmkit.models.architecture import Architecture
from vlmkit.planning.layout import fewest_ranks
from vlmkit.runs.run import Run

if TYPE_CHECKING:
    import numpy as np

MEDIA_KEYS = ("data.min_pixels", "data.max_pixels", "data.max_image_tokens", "data.video_fps", "data.video_max_frames")
ENOUGH_STEPS = 100
_MOST_ROWS = 128
_USUAL_ROW, _ROW_MULTIPLE = 2048, 64  # Tokens.
_LONGEST_SAMPLE = 32_768
_HELD_OUT, _MOST_HELD_OUT = 0.1, 0.2  # Of the samples. Chance, and images with many questions, can make it more.
_FEWEST_TO_HOLD_OUT_FROM, _ENOUGH_HELD_OUT = 20, 500
_ENOUGH_SAMPLES, _MOST_EPOCHS = 3000, 3
# The best rate falls with the decoder's width, and is about ten times as high for LoRA as for whole weights.
_RATE_TIMES_WIDTH = {"lora": 0.6, "none": 0.06}
_HIGHEST_RATE = {"lora": 1e-3, "none": 1e-4}
_MOST_RANKS = 8
_SEQ_LENGTH, _ANSWER = 256, 8
_BYTES_PER_TOKEN = 8  # A generous bound, so that what fits the real tokenizer's row fits the byte-level one's.


@dataclass(frozen=True)
class SampleSizes:
    """Of each training sample."""

    tokens: "np.ndarray"
    image_tokens: "np.ndarray"
    lots: "np.ndarray | None" = None  # Which decide what is held out, if there is no other data to validate on.

    def with_images_of(self, most_tokens: int | None) -> "SampleSizes":
        """As they would be under `data.max_image_tokens`."""
        kept = self.image_tokens.clip(max=most_tokens) if most_tokens else self.image_tokens
        return replace(self, tokens=self.tokens - self.image_tokens + kept, image_tokens=kept)


def choose_name(config: Config) -> Config:
    model = config.model
    source = typed_path("the model", model.pretrained or model.language_from or model.vision_from or "model")
    name = source.resolve().name
    is_taken = source.resolve() == Path("runs", name).resolve()  # By an earlier run or its export.
    suffix = method_of(config) or ("tuned" if is_taken else None)
    return _chosen(config, {"name": f"{name}-{suffix}" if suffix else name})


def recall_choices(config: Config, recorded: Config, with_media: bool) -> Config:
    """A run keeps what was chosen for it, whatever the rules are now, and is judged on media as it saw them."""
    if with_media:
        config = with_keys(config, {key: attrgetter(key)(config) or attrgetter(key)(recorded) for key in MEDIA_KEYS})
    values = {key: attrgetter(key)(recorded) for key in config.choose if key in FIELDS and key != "parallel.auto"}
    return _chosen(config, {key: value for key, value in values.items() if value is not None})


def choose_for_model(config: Config, architecture: Architecture) -> Config:
    method, sources = "none" if config.peft.method == "none" else "lora", part_sources(config.model)
    rate = min(_HIGHEST_RATE[method], _RATE_TIMES_WIDTH[method] / architecture.decoder.hidden)
    rate *= keys.rate_factor if (keys := objective_keys(config)) else 1
    context = ((config.model.architecture or {}).get("text_config") or {}).get("max_position_embeddings")
    # Serving engines take adapters on the decoder alone. A part that starts fresh has to learn.
    frozen = {f"freeze.{part}": method == "lora" and part in sources for part in ("vision", "projector")}
    others: dict[str, Any] = {"parallel.auto": True, "optim.lr": max(float(f"{rate:.1e}"), config.optim.min_lr or 0)}
    if method == "lora" and sources and "projector" not in sources:  # Adapters would leave most of it as drawn.
        projector = (weight.published[0].rpartition(".")[0] for weight in architecture.projector.weights())
        others["peft.modules_to_save"] = list(dict.fromkeys(projector))
    others |= {"train.val_at_start": True, "data.val_by": "image"}
    if not (config.data.train or config.data.blend):  # The demo set has its own validation samples.
        others["data.val_fraction"] = 0.0
    longest = min(context or _LONGEST_SAMPLE, _LONGEST_SAMPLE)
    return _chosen(config, frozen | others | {"data.max_sample_length": longest})


def choose_for_data(config: Config, sizes: SampleSizes | None, round_rows: int) -> Config:
    """A step has a multiple of `round_rows` rows. Without `sizes`, the data is taken to be plentiful."""
    rows = _MOST_ROWS
    if sizes and "data.val_fraction" in config.choose:
        config, sizes = _with_hold_out(config, sizes)
    if sizes:
        epochs = min(_MOST_EPOCHS, math.ceil(_ENOUGH_SAMPLES / len(sizes.tokens)))
        config = _chosen(config, {"train.epochs": epochs})
        # A typed number of steps changes the run's length, and not its rows.
        steps_per_epoch = ENOUGH_STEPS / (config.train.epochs or (1 if config.has_recipe else epochs))
        fewest_rows = round_rows if "train.global_batch" in config.choose else config.train.global_batch
        config = _chosen(config, {"data.seq_length": _row_length(sizes, steps_per_epoch * fewest_rows)})
        # Packing leaves gaps, so there are at least this many.
        full_rows = sizes.tokens.clip(max=config.data.seq_length).sum() / config.data.seq_length
        rows = min(rows, int((full_rows if config.data.pack else len(sizes.tokens)) / steps_per_epoch))
        config = _with_heaviest_row(config, sizes)
    batch = max(1, rows // round_rows) * round_rows
    return _chosen(config, {"data.seq_length": _USUAL_ROW, "train.global_batch": batch})


def _with_hold_out(config: Config, sizes: SampleSizes) -> tuple[Config, SampleSizes]:
    """Return the sizes of what is left to train on."""
    if sizes.lots is None:
        return config, sizes
    count = len(sizes.lots)
    for share in (min(_HELD_OUT, _ENOUGH_HELD_OUT / count) / 2**halved for halved in range(3)):
        fraction = float(f"{share:.2g}")
        kept = sizes.lots >= held_out_bound([int(sizes.lots.min())], fraction)
        if count >= _FEWEST_TO_HOLD_OUT_FROM and count - kept.sum() <= _MOST_HELD_OUT * count:
            rest = SampleSizes(sizes.tokens[kept], sizes.image_tokens[kept])
            return _chosen(config, {"data.val_fraction": fraction}), rest
    return _chosen(config, {"data.val_fraction": 0.0}), sizes


def finish_choosing(config: Config) -> Config:
    counts = {"sized_for.nodes": config.launcher.nodes, "sized_for.devices": config.launcher.devices}
    return replace(_chosen(config, counts), choose=[])


def _row_length(sizes: SampleSizes, rows: float) -> int:
    """Short enough for an epoch to make so many rows, and long enough for nearly every sample."""
    shared_out = min(_USUAL_ROW, sizes.tokens.sum() / rows) // _ROW_MULTIPLE
    nearly_longest = sizes.tokens[sizes.tokens.argsort()[len(sizes.tokens) * 95 // 100]]
    return int(max(shared_out, math.ceil(nearly_longest / _ROW_MULTIPLE))) * _ROW_MULTIPLE


def _with_heaviest_row(config: Config, sizes: SampleSizes) -> Config:
    """Tell the planner of the heaviest row that the data can make, unless the user has."""
    plan, longest = config.plan, int(sizes.tokens.max())
    fullest = min(config.data.seq_length, int(sizes.tokens.sum())) if config.data.pack else 0
    if not (plan.row_tokens or plan.sample_tokens):
        plan = replace(plan, row_tokens=max(longest, fullest), sample_tokens=longest)
    if plan.image_share is None:
        plan = replace(plan, image_share=round(float(sizes.image_tokens.max() / longest), 6))
    return replace(config, plan=plan)


def _chosen(config: Config, values: Mapping[str, Any]) -> Config:
    """Take those of the values whose keys are left to vlmkit."""
    taken = {key: values[key] for key in config.choose if key in values}
    left = [key for key in config.choose if key not in taken]
    return with_keys(config, taken | {"choose": left, "chosen": [*config.chosen, *taken]})


def tiny_keys(config: Config, architecture: Architecture, typed: Mapping[str, Any]) -> dict[str, Any]:
    """Those that shrink a recipe until a laptop runs it. Typed keys win over all of them."""
    data = config.data
    keys = _tiny_layout(config, architecture, typed) | {
        **{f"model.{key}": _rehearsed(getattr(config.model, key)) for key in SOURCE_KEYS},
        "data.seq_length": min(data.seq_length, _SEQ_LENGTH),
        "data.min_pixels": None,
        "data.max_pixels": max(128 * 128, typed.get("data.min_pixels") or 0),
        "train.global_batch": 4,
        "train.micro_batch": 1,
        "train.val_every": 0,
        "optim.warmup": 0.2,
        "checkpoint.every": 5,
        "launcher.devices": None,
        "choose": [key for key in config.choose if key.startswith("sized_for.")],
    }
    if config.launcher.kind == "slurm":
        keys["launcher.nodes"] = None
    if "data.seq_length" not in typed:  # A longer sample gets a row to itself, so the user's whole file is rehearsed.
        keys["data.max_sample_length"] = _BYTES_PER_TOKEN * (data.max_sample_length or data.seq_length)
    if wanted_by(config).room:
        keys["objective.max_completion_length"] = _ANSWER
    if not typed.get("train.epochs"):
        keys["train.steps"] = 10
    return {key: value for key, value in keys.items() if key not in typed}


def _rehearsed(source: str | None) -> str | None:
    """A run's own rehearsal stands in for it. All other sources give way to fresh weights."""
    run = Run.find(f"{source}-tiny") if source else None
    return str(run.path) if run and run.saved_steps() else None


def _tiny_layout(config: Config, architecture: Architecture, typed: Mapping[str, Any]) -> dict[str, Any]:
    full = config.parallel
    free = [name for name in ("etp", "cp", "ep", "tp", "pp", "vpp") if f"parallel.{name}" not in typed]
    degrees: dict[str, Any] = {name: getattr(full, name) and min(getattr(full, name), 2) for name in free}
    for name in free:  # The kinds that change least are given up first.
        if fewest_ranks(replace(full, **degrees), architecture) > _MOST_RANKS and name != "vpp":
            degrees[name] = 1
    if "tp" in free:
        degrees["tp"] = max(degrees["tp"], typed.get("parallel.encoder_tp") or 0)
    if full.encoder_tp:
        degrees["encoder_tp"] = degrees.get("tp", full.tp) if full.encoder_tp == full.tp else 1
    if degrees.get("pp", full.pp) == 1:
        degrees["vpp"] = 1
    return {f"parallel.{name}": value for name, value in (degrees | {"pp_layers": None}).items()}
