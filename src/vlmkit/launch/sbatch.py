"""A job as a Slurm batch job: its options, and the lines that requeue it. Nothing here submits."""

import math
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.schema import LauncherConfig, ModelConfig
from vlmkit.data.cache import cache_root
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import SOURCE_KEYS
from vlmkit.launch import scheduler
from vlmkit.launch.exchange import STOP_MARGIN, Exchange, is_plain, rank_script
from vlmkit.planning import host
from vlmkit.runs.run import Run

_WARN_SECONDS, _MOST_WARN_SECONDS = 300, 65_535
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_BINDS_GPUS = re.compile(r"--(gpus-per-task|tres-per-task=.*gpu|(gpu|tres)-bind(?![= ](gres/gpu:)?none))")
_OWN_KEYS = {
    "launcher.nodes": ("nodes",),
    "launcher.devices": ("ntasks", "ntasks-per-node", "gpus", "gpus-per-task", "ntasks-per-gpu"),
    "launcher.gpu_type": ("gpus-per-node",),
    "launcher.cpus_per_task": ("cpus-per-task",),
    "launcher.warn_seconds": ("signal",),
    "launcher.time": ("time",),
    "launcher.wait": ("wait",),
    "launcher.job_dir": ("output", "error", "open-mode"),
    "launcher.retries": ("requeue", "no-requeue"),
    "launcher.ssh_host": ("clusters",),
    "--multirun": ("array", "wrap"),
}
REQUEUE = Path(__file__).with_name("requeue.sh")  # Each job gets a copy, which outlasts an upgrade.


def job_folder(job: Job, exchange: Exchange) -> Path:
    """Where the scripts and Slurm's log go."""
    given = job.config.launcher.job_dir
    folder = Path(given).expanduser().absolute() / exchange.folder.name if given else exchange.folder
    if not is_plain(folder):
        key, value = ("launcher.job_dir", given) if given else ("run.dir", job.run.path)
        raise InputError(
            f"{key}={value} gives a path with characters that NeMo-Run does not quote in a batch script; set "
            "launcher.job_dir to a shared folder whose path has only letters, digits and _ . / - + = @"
        )
    return folder


def job_name(job: Job) -> str:
    given = _extra_options(job.config.launcher).get("job-name")
    return str(given or re.sub(r"[^\w.=+-]", "_", f"{job.task}-{job.run.path.name}", flags=re.ASCII))


def batch_options(job: Job) -> dict[str, Any]:
    """Return sbatch's options but for nodes and tasks, by their long names."""
    launcher = job.config.launcher
    named = {key: getattr(launcher, key) for key in ("account", "partition", "qos", "time", "gpu_type")}
    options: dict[str, Any] = {key: _checked(f"launcher.{key}", value) for key, value in named.items() if value}
    gpu_type = options.pop("gpu_type", None)
    if launcher.accelerator != "cpu" and launcher.request_gpus:
        options["gpus-per-node"] = f"{gpu_type}:{launcher.devices}" if gpu_type else launcher.devices
    elif gpu_type:
        raise InputError("launcher.gpu_type is set, but this job asks Slurm for no GPUs; unset it")
    options["cpus-per-task"] = launcher.cpus_per_task or 1 + (job.config.data.workers or 0)
    if megabytes := _megabytes(job):
        options["mem"] = f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"
    warning = _warn_seconds(job)
    if job.task == Task.TRAIN:
        options["signal"] = f"USR1@{warning}"
    options |= _extra_options(launcher)
    _check_gpus_are_shared(launcher, options)
    return options


def _megabytes(job: Job) -> int | None:
    """None where the site has its own say, even with `mem: null`, or where Slurm does not count memory."""
    launcher = job.config.launcher
    said = {_long_name(name) for name in launcher.sbatch}.intersection(_MEMORY_OPTIONS)
    if said or any(name.startswith("SBATCH_MEM_PER_") for name in os.environ):
        return None
    most = scheduler.node_megabytes(os.environ.get("SBATCH_PARTITION") or launcher.partition)
    return int(min(1024 * math.ceil(host.node_bytes(job) / 2**30), most)) if most > 1 else None


def _check_gpus_are_shared(launcher: LauncherConfig, options: dict[str, Any]) -> None:
    variables = {"SBATCH_GPUS_PER_TASK": "--gpus-per-task", "SBATCH_GPU_BIND": "--gpu-bind"}
    given = [f"{option}={os.environ[name]}" for name, option in variables.items() if name in os.environ]
    given += [*launcher.srun, *(f"--{name}={value}" for name, value in options.items())]
    if (launcher.devices or 1) > 1 and (found := _BINDS_GPUS.search(" ".join(given))):
        raise InputError(
            f"Slurm's {found[0]} hides a node's other GPUs from each rank, and NCCL needs them; take it out of "
            "launcher.sbatch, launcher.srun and the SBATCH_ variables. Each rank picks its own GPU"
        )


def _long_name(given: object) -> str:
    return str(given).lstrip("-").replace("_", "-")


def _checked(key: str, value: Any) -> str:
    if re.search(r"""[\x00-\x1f\x7f'"\\]""", str(value)):
        raise InputError(f"{key}={value!r} has a quote, a backslash or a line break, which #SBATCH lines cannot hold")
    return str(value)


def _extra_options(launcher: LauncherConfig) -> dict[str, Any]:
    options = {}
    for given, value in launcher.sbatch.items():
        name = _long_name(given)
        if not re.fullmatch(r"[a-z][a-z-]+", name) or isinstance(value, dict | list):
            raise InputError(f"launcher.sbatch: {given!r} must be a long option of sbatch with one value, such as mem")
        if owner := next((key for key, names in _OWN_KEYS.items() if name in names), None):
            raise InputError(f"launcher.sbatch.{given} is vlmkit's to set; use {owner}")
        if value is not None and str(value).lower() != "false":
            options[name] = str(value).lower() == "true" or _checked(f"launcher.sbatch.{given}", value)
    return options


def _warn_seconds(job: Job) -> int:
    """Slurm may signal up to a minute early, and a job that is warned as it starts would do one step each time."""
    launcher = job.config.launcher
    if (limit := scheduler.seconds_of(launcher.time or "0")) is None:
        raise InputError(f"launcher.time={launcher.time} is not a time; write MINUTES, HH:MM:SS or DAYS-HH:MM:SS")
    if (launcher.warn_seconds or 0) >= limit:
        raise InputError(f"launcher.warn_seconds={launcher.warn_seconds} leaves nothing of launcher.time; lower it")
    needed = min(STOP_MARGIN * (job.run.seconds_to_stop() or host.seconds_to_stop(job)), limit / 2, _MOST_WARN_SECONDS)
    return launcher.warn_seconds or int(max(1, min(_WARN_SECONDS, limit / 4), needed))


def setup_lines(job: Job, exchange: Exchange) -> str:
    launcher = job.config.launcher
    lines = [
        "set +vx",
        f"exchange={shlex.quote(str(exchange.folder))}",
        'rm -f "$exchange/result.json" "$exchange/failure.json"',
        "unset MASTER_ADDR MASTER_PORT  # The submitting shell's.",
    ]
    if launcher.setup:
        lines += ["set -e", *launcher.setup, "set +e"]
    if job.task == Task.TRAIN:
        checkpoints = shlex.quote(str(job.run.checkpoint(0).parent))
        lines += [f"checkpoints={checkpoints}", f"retries={launcher.retries}", f'source "$exchange/{REQUEUE.name}"']
    return "\n".join(lines)


def srun_arguments(job: Job) -> list[str]:
    """With no --wait, as the first rank of `verify` goes on alone. srun does not inherit the CPUs from sbatch."""
    cpus = batch_options(job)["cpus-per-task"]
    own = ["--wait=0", "--open-mode=append", "--quiet", f"--cpus-per-task={cpus}"]
    return [shlex.quote(argument) for argument in (*own, *job.config.launcher.srun)]


def container_mounts(job: Job) -> list[str]:
    """All that the job reads is mounted at its own path, unless the user's mounts cover it."""
    launcher = job.config.launcher
    if not launcher.container:
        if launcher.mounts:
            raise InputError("launcher.mounts needs launcher.container, an image for Pyxis")
        return []
    data = job.config.data
    named = [Path(path) for path in (data.train, data.val, data.media_root, *(data.blend or ())) if path]
    named = [path for path in named if path.is_absolute()]  # The rest is on the hub.
    folders = {next(filter(Path.is_dir, (path, *path.parents))) for each in named for path in (each, each.resolve())}
    folders |= {job.run.path, *job.data_folders, *_model_folders(job.config.model), *map(Path, caches(job).values())}
    folders |= set(_model_folders(ModelConfig(**job.config.second_model or {})))
    folders |= {folder.resolve() for folder in folders}  # A link leads nowhere unless its target is there too.
    mounts, covered = list(launcher.mounts), [Path((mount.split(":") * 2)[1]) for mount in launcher.mounts]
    for folder in sorted(folders):
        if not any(map(folder.is_relative_to, covered)):
            if ":" in str(folder):
                raise InputError(f"Pyxis cannot mount {folder}, which has a colon; add a parent to launcher.mounts")
            mounts.append(f"{folder}:{folder}")
            covered.append(folder)
    if odd := next((mount for mount in mounts if "," in mount), None):
        raise InputError(f"Pyxis cannot mount {odd}, which has a comma; put a parent folder in launcher.mounts")
    return [shlex.quote(mount) for mount in mounts]


def _model_folders(model: ModelConfig) -> Iterator[Path]:
    """A run that serves as a source may have borrowed its own base."""
    for name in filter(None, (getattr(model, key) for key in SOURCE_KEYS)):
        if Path(name).is_absolute():
            yield Path(name)
            if (run := Run.find(name)) and run.recorded.peft.method != "none" and name != model.processor:
                yield from _model_folders(run.recorded.model)


def caches(job: Job) -> dict[str, str]:
    """By their variables. A container has another home, and would not find what was fetched and indexed here."""
    from huggingface_hub import constants

    env = {name: str(value) for name, value in job.config.launcher.env.items()}
    hub = {"HF_HOME": env["HF_HOME"]} if "HF_HOME" in env else {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
    found = {"VLMKIT_CACHE": str(cache_root()), **hub}
    found |= {name: env[name] for name in ("VLMKIT_CACHE", "HF_HUB_CACHE") if name in env}
    return {name: path for name, path in found.items() if job.config.launcher.container and _can_exist(Path(path))}


def _can_exist(folder: Path) -> bool:
    return folder.is_dir() or os.access(next(filter(Path.exists, folder.absolute().parents)), os.W_OK)


def slurm_rank_script(job: Job, exchange: Exchange) -> str:
    launcher = job.config.launcher
    python = launcher.python or ("python" if launcher.container else sys.executable)
    return rank_script(job, python, [exchange.folder], caches(job))
