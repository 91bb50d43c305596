"""What `vlmkit eval MODEL` stands for, and the checks of the keys that judge a model."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlmkit.base.errors import InputError
from vlmkit.base.hardware import visible_gpus
from vlmkit.config.files import typed_path
from vlmkit.config.overrides import split_word
from vlmkit.config.schema import Config
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import checked_source
from vlmkit.runs.run import Run
from vlmkit.scoring.names import check_best_figure, check_scorer_names

START = "0"  # As eval.step: the weights that training begins with.
_NO_RUN = "runs/.eval"  # So that a run which is named after the model has no say. Only a cluster's logs go there.


def evaluation_words(words: Sequence[str]) -> list[str]:
    """Replace a MODEL among the words by the keys that it stands for. Typed ones come later, and so win."""
    models = [word for word in words if ("=" not in word and not word.startswith("~")) or word.startswith("~/")]
    models = models or [word for word in words if os.path.isdir(word)]  # noqa: PTH112 - a sweep's folders have a "=".
    if not models:
        return list(words)
    rest = [word for word in words if word != models[0]]
    typed = {key for key, _ in map(split_word, rest)}
    if clash := typed & {"recipe", "model"}:
        raise InputError(f"{models[0]} and {clash.pop()}= both name the model to judge; keep one")
    source = checked_source("MODEL", models[0])
    if run := Run.find(source):
        return [*_of_run(run, typed), *rest]
    if "eval.step" in typed:
        raise InputError(f"--step picks one of a run's checkpoints, and {models[0]} is not a run folder; leave it out")
    if not typed & {"data", "data.val", "data.train", "data.blend"}:
        raise InputError(f"{models[0]} is not a run folder, so there is nothing to evaluate on; add data.val=FILE")
    return [f"model.pretrained={source}", f"run.dir={_NO_RUN}", f"eval.step={START}", *rest]


def _of_run(run: Run, typed: set[str]) -> list[str]:
    """A run decides the model, the data and the scorers. It is judged here, wherever it trained."""
    words = [
        f"recipe={run.config}",
        "eval.keep_scores=true",
    ]
    words += ["launcher=local"] * ("launcher" not in typed)
    words += ["parallel=auto"] * all(key.partition(".")[0] != "parallel" for key in typed)
    if run.recorded.launcher.accelerator != "cpu" and "launcher" not in typed and not visible_gpus():
        words += ["~train.precision", "~model.backend", "~data.workers"]
    if "data.val" in typed:  # The training data need no longer be there.
        words += ["~data.train", "~data.blend", "~data.val_split"]
    if typed & {"data.val", "data.val_split"}:
        words.append("~data.val_fraction")
    return words


def judges_the_start(job: Job) -> bool:
    return job.task == Task.EVAL and job.config.eval.step == START


def checked_evaluation(config: Config, task: Task) -> Config:
    check_scorer_names("eval.scorers", config.eval.scorers)
    if task != Task.EVAL:
        check_best_figure(config)
        return replace(config, eval=replace(config.eval, step=None, predictions=None, keep_scores=False))
    step, file = config.eval.step, config.eval.predictions
    if step not in (None, START):
        step = str(Run(Path(str(config.run.dir))).step(step, config))
    if file:
        _check_replaceable(path := typed_path("--predictions", file))
        file = str(path)
    return replace(config, eval=replace(config.eval, step=step, predictions=file))


def _check_replaceable(path: Path) -> None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if path.is_file():
        with contextlib.suppress(ValueError, TypeError, RecursionError), path.open("rb") as lines:
            if {"source", "prompt", "answer", "expected", "cut"} <= set(json.loads(lines.readline())):
                return
    raise InputError(f"--predictions {path} exists, and is no file of predictions to replace; give another name")
