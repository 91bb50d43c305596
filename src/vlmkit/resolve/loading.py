"""From a run folder, a Hugging Face folder or a hub id to the job that holds its model in one process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError, alternatives, suggestion
from vlmkit.base.hardware import host_memory, visible_gpus
from vlmkit.config.compose import compose, with_keys
from vlmkit.config.overrides import Overrides, parse_overrides
from vlmkit.config.schema import Config
from vlmkit.config.sections.launcher import LauncherConfig
from vlmkit.config.sections.parallel import ParallelConfig
from vlmkit.job.hub import MAIN
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import ModelSource, as_run, checked_source, is_hub_id, local_folder
from vlmkit.resolve.architecture import settle_architecture
from vlmkit.resolve.data import settle_data
from vlmkit.resolve.downloads import download_sources
from vlmkit.resolve.machine import settle_accelerator
from vlmkit.resolve.settle import job_of
from vlmkit.runs.checkpoint_files import best_saved, damage
from vlmkit.runs.folder import RunFolder

DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp32": "fp32", "float32": "fp32"}
_ARGUMENT = "MODEL"
_DATA_KEYS = "media_root question_key answer_key caption_prompt pixel_boxes min_pixels max_pixels max_image_tokens"
_KEYS = (
    *(f"data.{name}" for name in (*_DATA_KEYS.split(), "video_fps", "video_max_frames")),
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
    if run := as_run(source):
        checkpoint, job = run.checkpoint(chosen_step(run, step)), _run_job(run, dtype, keys)
        if found := damage(checkpoint):
            raise InputError(f"{checkpoint} is damaged: {found}. Restore it, or choose another step")
    elif step is not None:
        raise InputError(f"a step picks one of a run's checkpoints, and {source} is not a run folder; leave it out")
    else:
        _check_published(ModelSource(_ARGUMENT, source, revision or MAIN))
        config = Config(name=source)
        config.model.pretrained, config.model.revision = source, revision
        settle_architecture(config, {}, download=True)
        job = _alone(config, source, dtype, keys)
    download_sources(job, has_checkpoint=bool(checkpoint))
    return job, checkpoint


def _run_job(run: RunFolder, dtype: str | None, keys: dict[str, Any]) -> Job:
    """A run decides the model and how it sees media. Its launcher, loggers and data may be another machine's."""
    config = compose(Overrides(str(run.config)))
    config.run.dir = config.model.processor = str(run.path.absolute())
    data, config.loggers, config.callbacks = config.data, {}, {}
    data.train, data.blend, data.val, data.val_fraction, data.media_root = None, None, None, 0.0, None
    return _alone(config, str(run.path), dtype, keys)


def _alone(config: Config, source: str, dtype: str | None, keys: dict[str, Any]) -> Job:
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"the dtype {dtype} is not known; use bf16 or fp32")
    config.parallel, config.launcher = ParallelConfig(sp=False), LauncherConfig(nodes=1, devices=1)
    config.model.backend, config.model.capacity_factor, config.model.pad_to_capacity = "auto", None, False
    config.train.precision, config.train.recompute = DTYPES.get(dtype or ""), "none"
    text = (config.model.architecture or {}).get("text_config") or {}
    config.data.max_sample_length = text.get("max_position_embeddings") or _USUAL_CONTEXT
    config = with_keys(config, keys)
    if config.model.processor:
        config.model.processor = checked_source("model.processor", config.model.processor)
    settle_data(config.data, Task.EVAL)
    settle_accelerator(config)
    job = job_of(config, Task.EVAL)
    _check_fit(job, source)
    return job


def chosen_step(run: RunFolder, step: int | str | None) -> int:
    """`step` is a number, "best" for the lowest validation loss, or None for the latest."""
    run.check_format()
    if not (steps := run.saved_steps()):
        raise InputError(f"{run.path} is a run with no checkpoint yet; train it first")
    if step == "best":
        if not (best := best_saved(run)):
            raise InputError(f"no checkpoint of {run.path} has a validation loss; use step {alternatives(steps)}")
        return best[1]
    if step is not None and str(step) not in map(str, steps):
        raise InputError(f"{run.path} has no checkpoint of step {step}; use {alternatives([*steps, 'best'])}")
    return steps[-1] if step is None else int(step)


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
    overrides = parse_overrides(words)
    for key in (*["recipe"] * bool(overrides.recipe), *overrides.presets, *overrides.keys):
        if key not in _KEYS:
            raise InputError(f"{key} has no effect on a model that is only loaded; {suggestion(key, _KEYS)}")
    return overrides.keys


def _check_fit(job: Job, source: str) -> None:
    launcher, precision = job.config.launcher, job.config.train.precision
    gpu = visible_gpus()[0] if launcher.accelerator == "cuda" else None
    memory, where = (gpu.memory, f"the {gpu.name}") if gpu else (host_memory(), "this machine")
    needed = sum(weight.size for weight in job.weights.values()) * (4 if precision == "fp32" else 2)
    if not launcher.check_fit or needed <= _USABLE_SHARE * memory:
        return
    advice = "Use a larger device, or `vlmkit eval eval.generate=true` or a serving engine on several"
    if precision == "fp32" and needed / 2 <= _USABLE_SHARE * memory:
        advice = "It fits with --dtype bf16"
    raise InputError(
        f"{source} needs {needed / 2**30:,.1f} GiB for its weights in {precision}, and {where} has "
        f"{memory / 2**30:,.1f} GiB. {advice}. (launcher.check_fit=false skips this check.)"
    )
