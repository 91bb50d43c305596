"""From a run folder, a Hugging Face folder or a hub id to the job that holds its model in one process."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError, suggestion
from vlmkit.base.hardware import host_memory, visible_gpus
from vlmkit.base.hub import MAIN
from vlmkit.config.compose import compose
from vlmkit.config.keys import with_keys
from vlmkit.config.overrides import split_word
from vlmkit.config.schema import Config, LauncherConfig, ModelConfig, ParallelConfig
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import ModelSource, checked_source, is_hub_id, local_folder
from vlmkit.planning.memory import exact_state
from vlmkit.resolve.architecture import with_architecture
from vlmkit.resolve.data import checked_data
from vlmkit.resolve.defaults import MEDIA_KEYS
from vlmkit.resolve.downloads import download_sources
from vlmkit.resolve.machine import with_accelerator
from vlmkit.resolve.settle import job_of
from vlmkit.runs.checkpoint_files import damage
from vlmkit.runs.run import Run

DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp32": "fp32", "float32": "fp32"}
_ARGUMENT = "MODEL"
_KEYS = (
    *("data.media_root", "data.question_key", "data.answer_key", "data.caption_prompt", "data.pixel_boxes"),
    *("data.prompt", "data.image_key", "data.video_key", "data.options_key", "data.ignore_keys", "data.subset"),
    *("data.split", "data.choice_answer", "data.literal_marks"),
    *MEDIA_KEYS,
    *("model.revision", "model.processor", "model.backend", "launcher.accelerator", "launcher.check_fit"),
)
_USUAL_CONTEXT = 131_072  # For a config that states none.
_USABLE_SHARE = 0.9  # The rest is the least that the cache and the runtime need.


def loading_job(
    source: str, step: int | str | None = None, dtype: str | None = None, words: Sequence[str] = ()
) -> tuple[Job, Path | None]:
    """Return the job, and a run's checkpoint. What the job needs from the hub is downloaded."""
    source, keys, checkpoint = checked_source(_ARGUMENT, source), _typed_keys(words), None
    revision = keys.pop("model.revision", None)
    if revision and not is_hub_id(source):
        raise InputError(f"model.revision={revision} has no effect, as {source} is not a hub id; leave it out")
    if run := Run.find(source):
        checkpoint, job = run.checkpoint(run.step(step)), _run_job(run, dtype, keys)
        if found := damage(checkpoint):
            raise InputError(f"{checkpoint} is damaged: {found}. Restore it, or choose another step")
    elif step is not None:
        raise InputError(f"a step picks one of a run's checkpoints, and {source} is not a run folder; leave it out")
    else:
        _check_published(ModelSource(_ARGUMENT, source, revision or MAIN))
        config = Config(name=source, model=ModelConfig(pretrained=source, revision=revision))
        job = _alone(with_architecture(config, typed=(), run=None, download=True), source, dtype, keys)
    download_sources(job, has_checkpoint=bool(checkpoint))
    return job, checkpoint


def _run_job(run: Run, dtype: str | None, keys: dict[str, Any]) -> Job:
    """A run decides the model and how it sees media. Its launcher, loggers and data may be another machine's."""
    data = replace(run.recorded.data, train=None, blend=None, val=None, val_fraction=0.0, media_root=None)
    data = replace(data, subset=None, split=None, val_split=None)
    model = replace(run.recorded.model, processor=str(run.path))
    config = replace(run.recorded, model=model, data=data, loggers={}, callbacks={})
    return _alone(config, str(run.path), dtype, keys)


def _alone(config: Config, source: str, dtype: str | None, keys: dict[str, Any]) -> Job:
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"the dtype {dtype} is not known; use bf16 or fp32")
    text = (config.model.architecture or {}).get("text_config") or {}
    keys = {"data.max_sample_length": text.get("max_position_embeddings") or _USUAL_CONTEXT} | keys
    config = with_keys(in_one_process(config, DTYPES.get(dtype or "")), keys)
    if processor := config.model.processor:
        config = with_keys(config, {"model.processor": checked_source("model.processor", processor)})
    job = job_of(with_accelerator(replace(config, data=checked_data(config.data, Task.EVAL))), Task.EVAL)
    _check_fit(job, source)
    return job


def in_one_process(config: Config, precision: str | None) -> Config:
    """As a server runs a model, which drops no token at an expert's capacity."""
    return replace(
        config,
        parallel=ParallelConfig(sp=False),
        launcher=LauncherConfig(nodes=1, devices=1),
        model=replace(config.model, backend="auto", capacity_factor=None, pad_to_capacity=False),
        train=replace(config.train, precision=precision, recompute="none"),
        objective={},
        second_model=None,
    )


def _check_published(source: ModelSource) -> None:
    """Planning's own messages would speak of config keys that loading does not take."""
    if not (Path(source.name).is_absolute() or is_hub_id(source.name)):
        raise InputError(f"{source.name} is not a folder here; check the name")
    folder = local_folder(source, ["config.json"])
    if not (folder / "config.json").is_file() and (folder / "adapter_config.json").is_file():
        raise InputError(
            f"{source.name} is an adapter for peft; give its run folder, or an export made without --adapter"
        )
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{source.name} has no config.json, and is no run that has started; give a run folder (and a step to "
            "pick its checkpoint), or the Hugging Face folder of a whole model"
        )


def _typed_keys(words: Sequence[str]) -> dict[str, Any]:
    for word in words:
        key = split_word(word)[0]
        if key not in _KEYS:
            raise InputError(f"{key} has no effect on a model that is only loaded; {suggestion(key, _KEYS)}")
    command = compose(words)  # A key that `~` takes out has its default there.
    return {key: attrgetter(key)(command.config) for key, _ in map(split_word, words)}


def _check_fit(job: Job, source: str) -> None:
    launcher, precision = job.config.launcher, job.config.train.precision
    gpu = visible_gpus()[0] if launcher.accelerator == "cuda" else None
    memory, where = (gpu.memory, f"the {gpu.name}") if gpu else (host_memory(), "this machine")
    needed = exact_state(job, job.layout)[0].parameters
    if not launcher.check_fit or needed <= _USABLE_SHARE * memory:
        return
    advice = "Use a larger device, or `vlmkit eval eval.generate=true` or a serving engine on several"
    if precision == "fp32" and needed / 2 <= _USABLE_SHARE * memory:
        advice = "It fits with --dtype bf16"
    raise InputError(
        f"{source} needs {needed / 2**30:,.1f} GiB for its weights in {precision}, and {where} has "
        f"{memory / 2**30:,.1f} GiB. {advice}. (launcher.check_fit=false skips this check.)"
    )
