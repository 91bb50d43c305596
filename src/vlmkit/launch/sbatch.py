"""A job as a Slurm batch job: its options, and the lines that requeue it. Nothing here submits."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.schema import LauncherConfig
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import SOURCE_KEYS
from vlmkit.launch.exchange import Exchange, is_plain, rank_script

_WARN_SECONDS = 300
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
# It runs outside the container, so it is shell. A TERM waits for srun, which leaves the ranks time to save.
_REQUEUE = """\
newest() { ls "$checkpoints" 2>/dev/null | grep -x 'step_[0-9]*' | sort -V | tail -n 1; }
requeue_if_unfinished() {
    local status=$?
    [[ $status == 0 ]] && ! grep -qs '"stopped"' "$exchange/result.json" && exit 0
    [[ $status == 0 ]] && status=1
    [[ -e $exchange/stop ]] || grep -qs '"status": 2' "$exchange/failure.json" && exit $status
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]] || exit $status
    if [[ ! -e $exchange/result.json && $(newest) == "$newest_at_start" ]]; then
        echo "$SLURM_RESTART_COUNT" >>"$exchange/fruitless"
        if (($(wc -l <"$exchange/fruitless") > retries)); then
            echo "Not requeueing: it failed with no new checkpoint, and launcher.retries=$retries."
            exit $status
        fi
    else
        rm -f "$exchange/fruitless"
    fi
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
    exit $status
}
newest_at_start=$(newest)
trap : TERM
trap requeue_if_unfinished EXIT"""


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
    warning = _warn_seconds(launcher)
    if job.task == Task.TRAIN:
        options["signal"] = f"USR1@{warning}"
    return options | _extra_options(launcher)


def _checked(key: str, value: Any) -> str:
    if re.search(r"""[\x00-\x1f\x7f'"\\]""", str(value)):
        raise InputError(f"{key}={value!r} has a quote, a backslash or a line break, which #SBATCH lines cannot hold")
    return str(value)


def _extra_options(launcher: LauncherConfig) -> dict[str, Any]:
    options = {}
    for given, value in launcher.sbatch.items():
        name = str(given).lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name) or isinstance(value, dict | list):
            raise InputError(f"launcher.sbatch: {given!r} must be a long option of sbatch with one value, such as mem")
        if owner := next((key for key, names in _OWN_KEYS.items() if name in names), None):
            raise InputError(f"launcher.sbatch.{given} is vlmkit's to set; use {owner}")
        if value is not None and str(value).lower() != "false":
            options[name] = str(value).lower() == "true" or _checked(f"launcher.sbatch.{given}", value)
    return options


def _warn_seconds(launcher: LauncherConfig) -> int:
    """Slurm may signal up to a minute early, and a job that is warned as it starts would do one step each time."""
    if not launcher.time or launcher.time.upper() in ("INFINITE", "UNLIMITED", "0"):
        return launcher.warn_seconds or _WARN_SECONDS
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", launcher.time)):
        raise InputError(f"launcher.time={launcher.time} is not a time; write MINUTES, HH:MM:SS or DAYS-HH:MM:SS")
    numbers = [int(number) for number in parts[2].split(":")]
    units = (3600, 60, 1) if parts[1] or len(numbers) == 3 else (60, 1)
    limit = 86400 * int(parts[1] or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))
    if (launcher.warn_seconds or 0) >= limit:
        raise InputError(f"launcher.warn_seconds={launcher.warn_seconds} leaves nothing of launcher.time; lower it")
    return launcher.warn_seconds or max(1, min(_WARN_SECONDS, limit // 4))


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
        lines += [f"checkpoints={checkpoints}", f"retries={launcher.retries}", _REQUEUE]
    return "\n".join(lines)


def srun_arguments(job: Job) -> list[str]:
    """With no --wait, as the first rank of `verify` goes on alone. srun does not inherit the CPUs from sbatch."""
    cpus = batch_options(job)["cpus-per-task"]
    own = ["--wait=0", "--open-mode=append", "--quiet", f"--cpus-per-task={cpus}"]
    return [shlex.quote(argument) for argument in (*own, *job.config.launcher.srun)]


def container_mounts(job: Job) -> list[str]:
    """The folders that the config names are mounted at their own paths, unless the user's mounts cover them."""
    config, launcher = job.config, job.config.launcher
    if not launcher.container:
        if launcher.mounts:
            raise InputError("launcher.mounts needs launcher.container, an image for Pyxis")
        return []
    sources = [Path(path) for path in (config.data.train, config.data.val, *(config.data.blend or ())) if path]
    files = [next(filter(Path.is_dir, (source, *source.parents))) for source in sources if source.is_absolute()]
    named = (config.data.media_root, *(getattr(config.model, key) for key in SOURCE_KEYS))
    folders = {job.run.path, *files, *(Path(path) for path in named if path and Path(path).is_absolute())}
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


def slurm_rank_script(job: Job, exchange: Exchange) -> str:
    launcher = job.config.launcher
    return rank_script(
        job, launcher.python or ("python" if launcher.container else sys.executable), [exchange.folder], {}
    )
