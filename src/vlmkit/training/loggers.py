"""The Lightning loggers that a recipe adds. Only training calls this, and only on its first rank."""

import dataclasses
import inspect
from typing import Any

from hydra.utils import get_class
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from vlmkit.base.errors import InputError
from vlmkit.job.job import Job

_EXAMPLE = "{_target_: lightning.pytorch.loggers.CSVLogger}"


def recipe_loggers(job: Job) -> list[Logger]:
    entries = job.config.loggers.items()
    return [_logger(f"loggers.{name}", entry, job) for name, entry in entries if entry is not None]


def _logger(key: str, entry: Any, job: Job) -> Logger:
    if not isinstance(entry, dict) or not isinstance(entry.get("_target_"), str):
        raise InputError(f"{key} names no class; write it as {_EXAMPLE}, with the class's arguments beside that")
    arguments = dict(entry)
    target = arguments.pop("_target_")
    if nested := [name for name, value in arguments.items() if isinstance(value, dict) and "_target_" in value]:
        raise InputError(f"{key}.{nested[0]} is a _target_ too, and only the logger is built; give it a plain value")
    try:
        kind = get_class(target)
    except (ImportError, ValueError) as error:
        reason = _one_line(error.__cause__ or error)
        raise InputError(f"{key}: {target} is no class that can be imported ({reason}); check or install it") from None
    if not issubclass(kind, Logger):
        raise InputError(f"{key}: {target} is not a Lightning logger; name one, such as {_EXAMPLE}")
    folder = inspect.signature(kind).parameters.get("save_dir")
    if folder and folder.default is folder.empty:
        arguments.setdefault("save_dir", str(job.run.path))
    try:
        logger = kind(**arguments)
        getattr(logger, "experiment", None)  # This is when a logger signs in.
    except ImportError as error:
        raise InputError(f"{key} needs a package ({_one_line(error)}); install it, or set {key}=null") from None
    except Exception as error:  # Each service's client has errors of its own.
        reason = f"{type(error).__name__}: {_one_line(error)}"
        raise InputError(f"{key} cannot be started ({reason}); mend that, or set {key}=null") from None
    return logger


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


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
