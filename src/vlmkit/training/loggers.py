"""A run's Lightning loggers: TensorBoard, and those that a recipe adds."""

import dataclasses
import inspect

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from vlmkit.config.targets import named_class, starting
from vlmkit.job.job import Job
from vlmkit.runs.folder import RunFolder

_MAY_HOLD_PASSWORDS = ("launcher", "loggers", "callbacks")


class RunTensorBoard(TensorBoardLogger):
    def __init__(self, run: RunFolder, resumed_step: int) -> None:
        super().__init__(run.path, "tensorboard", version="", default_hp_metric=False, purge_step=resumed_step + 1)

    @property
    def log_dir(self) -> str:
        return self.root_dir  # Lightning's would expand a $NAME in the run's path, and write elsewhere.


def recipe_loggers(job: Job) -> list[Logger]:
    """Only training calls this, and only on its first rank."""
    entries = job.config.loggers.items()
    return [_logger(f"loggers.{name}", entry, job) for name, entry in entries if entry is not None]


def _logger(key: str, entry: object, job: Job) -> Logger:
    kind, arguments = named_class(key, entry, Logger, "lightning.pytorch.loggers.CSVLogger")  # type: ignore[type-abstract]
    folder = inspect.signature(kind).parameters.get("save_dir")
    if folder and folder.default is folder.empty:
        arguments.setdefault("save_dir", str(job.run.path))
    with starting(key, f"set {key}=null"):
        logger = kind(**arguments)
        getattr(logger, "experiment", None)  # This is when a logger signs in.
        config = dataclasses.asdict(job.config)
        logger.log_hyperparams({name: value for name, value in config.items() if name not in _MAY_HOLD_PASSWORDS})
    return logger
