"""`scale=tiny`: the keys that shrink a recipe until a laptop runs it. Typed keys win over all of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vlmkit.config.schema import Config
from vlmkit.job.sources import SOURCE_KEYS
from vlmkit.models.architecture import Architecture
from vlmkit.planning.layout import fewest_ranks
from vlmkit.runs.run import Run

_MOST_RANKS = 8
_SEQ_LENGTH = 256
_BYTES_PER_TOKEN = 8  # A generous bound, so that what fits the real tokenizer's row fits the byte-level one's.


def tiny_keys(config: Config, architecture: Architecture, typed: Mapping[str, Any]) -> dict[str, Any]:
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
