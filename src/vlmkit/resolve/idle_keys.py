"""Typed keys that have no effect on a job. Released commands type some of them, so they warn and are not refused."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from vlmkit.config.objectives import DistillKeys, DpoKeys, GrpoKeys, objective_keys
from vlmkit.data.paths import may_have_splits
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import part_sources
from vlmkit.job.trainable import matched_keys
from vlmkit.planning.layout import tower_pool
from vlmkit.resolve.data import data_paths


def idle_keys(job: Job, typed: Iterable[str]) -> list[str]:
    """Return a warning for each."""
    rules = [*_of_model(job), *_of_data(job), *_of_objective(job), *_of_machine(job)]
    rules += _of_training(job) if job.task == Task.TRAIN else ()
    reasons = {key: next((why for pattern, why in rules if fnmatchcase(key, pattern)), None) for key in typed}
    return [f"Warning: {key} has no effect, as {why}." for key, why in reasons.items() if why]


# Each of these yields a pattern of keys, and why they are idle.


def _of_model(job: Job) -> Iterator[tuple[str, str]]:
    config, architecture, freeze = job.config, job.architecture, job.config.freeze
    excepted = matched_keys("freeze.except_patterns", freeze.except_patterns, architecture.weights)
    if not architecture.decoder.experts:
        yield "model.router_loss", "the model has no experts"
    if config.model.pretrained and all(each.key != "model.pretrained" for each in part_sources(config.model).values()):
        yield "model.pretrained", "each part comes from another source"
    if not (freeze.language or freeze.vision or freeze.projector or freeze.patterns):
        yield "freeze.except_patterns", "no other freeze key is set"
    if job.adapters and not {each.base.key for each in job.adapters} & excepted:
        yield "freeze.except_patterns", "it names nothing with an adapter; see peft.modules_to_save"
    yield "model.revision_name", "it is only a record; use model.revision"
    yield from architecture.prompt_format.idle_keys.items()


def _of_data(job: Job) -> Iterator[tuple[str, str]]:
    data = job.config.data
    if data.on_error == "fail":
        yield "data.max_skipped", "no sample is skipped; add data.on_error=skip"
    if not (data.train or data.blend or data.val):
        for name in ("media_root", "*_key", "ignore_keys", "choice_answer", "caption_prompt", "pixel_boxes", "video_*"):
            yield f"data.{name}", "the run takes the demo set; add data.train=FILE"
    if not data.val_fraction:
        yield "data.val_by", "nothing is held out; add data.val_fraction=0.05"
    paths = [Path(path) for path in data_paths(data)]
    if not (data.train or data.blend):
        yield "data.split", "it is the split of data.train; that of data.val is data.val_split"
    if not any(map(may_have_splits, paths)):
        yield "data.*split", "only a folder or a dataset on the hub has splits"
        if not any(path.suffix.lower() in (".xlsx", ".xlsm") for path in paths):
            yield "data.subset", "only a folder, a dataset on the hub or a workbook has subsets"


def _of_objective(job: Job) -> Iterator[tuple[str, str]]:
    keys = objective_keys(job.config)
    if not isinstance(keys, DpoKeys):
        yield "data.rejected_key", "only objective=dpo reads it"
    if isinstance(keys, DistillKeys) and not keys.on_policy:
        yield "objective.max_completion_length", "the student writes no answers; set objective.on_policy"
    if isinstance(keys, GrpoKeys):
        for name in ("epsilon", "importance_sampling_level"):
            yield f"objective.{name}", "answers serve one update, so their ratio is 1"
        if not keys.beta:
            yield "objective.reference", "objective.beta is 0"


def _of_machine(job: Job) -> Iterator[tuple[str, str]]:
    config, layout = job.config, job.layout
    if layout.tp == 1 and config.parallel.sp:
        yield "parallel.sp", "it works within tensor parallelism; set parallel.tp"
    if layout.dp * layout.cp * layout.vpp == 1 and config.parallel.overlap:
        yield "parallel.overlap", "no ranks exchange gradients"
    if config.objective:
        yield "train.pool_towers", "only supervised tuning pools its towers"
    if config.train.pool_towers is True and tower_pool(config, job.architecture, layout) == 1:
        yield "train.pool_towers", "no data-parallel ranks of one node can split the tower's heads in this layout"
    if config.launcher.accelerator == "cpu":
        yield "optim.offload", "on CPU all memory is the host's"
    if not config.train.cache_features:
        yield "train.feature_cache_gb", "train.cache_features is false"
    for name in ("options", "dir", "python"):  # With a host, the command has gone there and runs without one.
        if config.launcher.kind == "local":
            yield f"launcher.ssh_{name}", "launcher.ssh_host is not set"


def _of_training(job: Job) -> Iterator[tuple[str, str]]:
    config, data, optim = job.config, job.config.data, job.config.optim
    learning = {weight.part for key, weight in job.weights.items() if key not in job.frozen}
    own_rates = {"vision": optim.vision_lr, "projector": optim.projector_lr, "language": None}
    for part, name in (("vision", "tower"), ("projector", "projector")):
        if part not in learning:
            yield f"optim.{part}_lr", f"the {name} is frozen; add freeze.{part}=false to train it"
    if all(own_rates[part] is not None for part in learning):
        yield "optim.lr", "each part that trains has a rate of its own"
    if optim.schedule == "constant":
        yield "optim.min_lr", "optim.schedule=constant never lowers the rate"
    if not config.checkpoint.every and not config.checkpoint.keeps_best:
        yield "checkpoint.async_save", "checkpoint.every=0 saves only at the end, which waits"
    if not config.eval.samples:
        yield "eval.sample_tokens", "eval.samples=0 asks for no answers"
    if not (config.eval.scorers or config.eval.generate):
        yield "eval.max_new_tokens", "no answer is scored; add eval.scorers"
    for name in ("step", "predictions", "keep_scores"):
        yield f"eval.{name}", "only `vlmkit eval` reads it"
    yield "verify.*", "only `vlmkit verify` reads it"
    paths = [data.train] if data.train else list(data.blend or ())
    if paths and not (data.val or data.val_fraction or any(may_have_splits(Path(path)) for path in paths)):
        for pattern in ("train.val_*", "eval.*"):
            yield pattern, "there is nothing to validate on; add data.val=FILE or data.val_fraction=0.05"
