"""The callbacks that a recipe or a script adds, and those that cannot work. Loads no torch until it builds one."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from vlmkit.base.errors import InputError
from vlmkit.config.schema import Config
from vlmkit.config.targets import named_class, starting

if TYPE_CHECKING:
    from lightning.pytorch import Callback

# By how the name of Lightning's class ends.
_INSTEAD = {
    "Checkpoint": "vlmkit saves checkpoints itself; set checkpoint.every, checkpoint.keep or checkpoint.keep_best",
    "ProgressBar": "vlmkit shows progress itself; for another view of it, add to loggers",
    "ModelSummary": "vlmkit sums up the model itself; `vlmkit plan` tells more",
    "AccumulationScheduler": "Megatron accumulates gradients; set train.global_batch and train.micro_batch",
    "BatchSizeFinder": "`vlmkit plan` finds what fits; set train.micro_batch",
    "LearningRateFinder": "it would restart the optimizer; try rates with `--multirun optim.lr=1e-5,1e-4`",
    "WeightAveraging": "it would copy a sharded model; let the rate decay with optim.schedule and optim.min_lr",
    "Finetuning": "the optimizer's shards are fixed at the start; set freeze or optim.vision_lr",
    "ModelPruning": "it would replace parameters that Megatron holds; to train fewer, set freeze or peft",
    "SpikeDetection": "vlmkit guards each update itself; set optim.clip or train.max_skipped_updates",
    "ThroughputMonitor": "metrics.jsonl and the loggers get tokens_per_second, tflops and mfu already",
    "PredictionWriter": "a run has no predict loop; set eval.samples, or use `vlmkit generate`",
}


def check_recipe_callbacks(config: Config, build: bool = False) -> None:
    """Refuse Lightning's own classes by name, or with `build` by their arguments too. Others' are left to the ranks."""
    for name, entry in config.callbacks.items():
        if entry and (target := entry["_target_"]).startswith("lightning."):
            _check_class(f"callbacks.{name}", [target])
            if build:
                _build(f"callbacks.{name}", entry)


def recipe_callbacks(config: Config) -> "list[Callback]":
    check_recipe_callbacks(config)  # Before one that cannot work asks for its arguments.
    return [_build(f"callbacks.{name}", entry) for name, entry in config.callbacks.items() if entry is not None]


def check_callback(key: str, callback: object) -> None:
    from lightning.pytorch.callbacks import Callback, EarlyStopping, LearningRateMonitor, Timer

    from vlmkit.training.callback_states import to_json

    if not isinstance(callback, Callback):
        raise InputError(f"{callback!r} is not an instance of lightning.pytorch.Callback; give one")
    _check_class(key, [f"{kind.__module__}.{kind.__name__}" for kind in type(callback).__mro__])
    by_epoch = f"{key}: a run is one epoch to Lightning, so {type(callback).__name__} would act only once; leave out"
    if isinstance(callback, EarlyStopping) and callback._check_on_train_epoch_end:
        raise InputError(f"{by_epoch} check_on_train_epoch_end, and set train.val_every")
    if isinstance(callback, Timer) and callback._interval == "epoch":
        raise InputError(f"{by_epoch} interval")
    if isinstance(callback, LearningRateMonitor) and callback.logging_interval == "epoch":
        raise InputError(f"{by_epoch} logging_interval")
    to_json([callback])


def _build(key: str, entry: dict[str, Any]) -> "Callback":
    from lightning.pytorch import Callback

    kind, arguments = named_class(key, entry, Callback, "lightning.pytorch.callbacks.Timer")
    with starting(key, f"set {key}=null"):
        callback = kind(**arguments)
    check_callback(key, callback)
    return callback


def _check_class(key: str, paths: Iterable[str]) -> None:
    for path in paths:
        for ending, instead in _INSTEAD.items():
            if path.startswith("lightning.") and path.endswith(ending):
                raise InputError(f"{key}: {path.rpartition('.')[2]} cannot work here, so leave it out: {instead}")
