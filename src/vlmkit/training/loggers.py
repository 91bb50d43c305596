"""The Lightning loggers that a recipe adds. Only training calls this, and only on its first rank."""

import dataclasses
import inspect
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from vlmkit.config.targets import named_class, starting
from vlmkit.job.job import Job


def recipe_loggers(job: Job) -> list[Logger]:
    entries = job.config.loggers.items()
    return [_logger(f"loggers.{name}", entry, job) for name, entry in entries if entry is not None]


def _logger(key: str, entry: Any, job: Job) -> Logger:
    kind, arguments = named_class(key, entry, Logger, "lightning.pytorch.loggers.CSVLogger")  # type: ignore[type-abstract]
    folder = inspect.signature(kind).parameters.get("save_dir")
    if folder and folder.default is folder.empty:
        arguments.setdefault("save_dir", str(job.run.path))
    with starting(key, f"set {key}=null"):
        logger = kind(**arguments)
        getattr(logger, "experiment", None)  # This is when a logger signs in.
    return logger


class Hyperparameters(Callback):
    """Gives loggers the config, without the sections that may hold passwords."""

    def __init__(self, job: Job, loggers: list[Logger]) -> None:
        self._job, self._loggers = job, loggers

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        for logger in self._loggers:
            config = dataclasses.asdict(self._job.config)
            logger.log_hyperparams(
                {name: value for name, value in config.items() if name not in ("launcher", "loggers")}
            )
