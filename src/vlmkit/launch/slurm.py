"""Submit a job through NeMo-Run's SlurmExecutor, and follow it."""

import contextlib
import functools
import io
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.files import write_whole
from vlmkit.base.process import changed
from vlmkit.config.files import to_yaml
from vlmkit.job.job import Job
from vlmkit.launch import sbatch, scheduler
from vlmkit.launch.exchange import Exchange
from vlmkit.launch.output import Follower, output_to

_TASK = "ranks"
_REWRITTEN = "/nemo_run"  # NeMo-Run puts its own folder in place of this, wherever a script has it.
_LONGEST_POLL_SECONDS = 10


@contextlib.contextmanager
def _experiment(job: Job, exchange: Exchange, files: Path, log: Path) -> Iterator[Any]:
    """Yield the job as an experiment that writes its scripts under `files`."""
    launcher, folder = job.config.launcher, sbatch.job_folder(job, exchange)
    options, mounts = sbatch.batch_options(job), sbatch.container_mounts(job)
    setup, script = sbatch.setup_lines(job, exchange), sbatch.slurm_rank_script(job, exchange)
    if _REWRITTEN in f"{setup}{script}{folder}{options}{launcher.srun}" and not launcher.container:
        raise InputError(f"a path or a launcher key holds {_REWRITTEN}, which NeMo-Run would rewrite; rename it")
    with output_to(log), changed(vars(sys), {"stdin": io.StringIO()}):  # Or sbatch would get the user's input.
        from vlmkit.launch.nemo import OneLog, experiment, run

        executor = run.SlurmExecutor(
            account=None,
            time=None,
            job_name_prefix="vlmkit-",
            nodes=launcher.nodes,
            ntasks_per_node=launcher.devices,
            additional_parameters=options,
            setup_lines=setup,
            srun_args=sbatch.srun_arguments(job),
            container_image=launcher.container and shlex.quote(launcher.container),
            container_mounts=mounts,
            container_env=list(launcher.env) or None,
            job_details=OneLog(job_name=sbatch.job_name(job), log=str(folder / "slurm.log")),
            tunnel=run.LocalTunnel(job_dir=str(folder / "experiments")),
            packager=run.Packager(),
            poll_estimated_start_time=False,
        )
        with experiment("slurm", files) as submission:
            submission.add(run.Script(inline=script), executor=executor, name=_TASK)
            yield submission


def batch_script(job: Job, exchange: Exchange) -> str:
    """Return the script that `submit` would give to sbatch. It writes nothing that lasts."""
    with (
        tempfile.TemporaryDirectory() as files,
        _experiment(job, exchange, Path(files), Path(os.devnull)) as submission,
    ):
        submission.dryrun(log=False, delete_exp_dir=False)
        return next(Path(files).glob(f"**/{_TASK}_sbatch.sh")).read_text()


def check_submission(job: Job) -> None:
    sbatch.job_folder(job, Exchange.new(job))
    sbatch.batch_options(job)
    sbatch.container_mounts(job)
    if not shutil.which("sbatch"):
        raise InputError("there is no sbatch here; submit from a login node, or name one with launcher.ssh_host")


def submit(job: Job, exchange: Exchange) -> scheduler.SlurmJob:
    folder = sbatch.job_folder(job, exchange)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"launcher.job_dir: {folder} cannot be written ({error.strerror}); choose another") from None
    write_whole(exchange.config, to_yaml(job.config))
    shutil.copyfile(sbatch.REQUEUE, exchange.folder / sbatch.REQUEUE.name)
    for cache in sbatch.caches(job).values():
        with contextlib.suppress(OSError):  # Pyxis mounts only what exists.
            Path(cache).mkdir(parents=True, exist_ok=True)
    with _experiment(job, exchange, folder, folder / "launcher.log") as submission:
        from invoke.exceptions import UnexpectedExit

        try:
            submission.run(detach=True)
        except UnexpectedExit as refusal:
            reason = " ".join(refusal.result.stderr.replace("sbatch: error: ", "").split())
            keys = "launcher.account, partition, qos, time, nodes, devices, cpus_per_task and sbatch (such as mem)"
            raise InputError(f"Slurm refused the job: {reason}. Check {keys}; --dry-run shows the script") from None
        number = submission.jobs[0].handle.rpartition("/")[2].partition(";")[0]
    return scheduler.SlurmJob(number, sbatch.job_name(job), str(folder / "slurm.log"))


def follow(slurm: scheduler.SlurmJob, exchange: Exchange, out: TextIO) -> dict[str, Any]:
    """Relay what the job says until it ends, through any requeues, and return its result."""
    said, pause = Follower(exchange.console, functools.partial(print, end="", file=out, flush=True)), 1.0
    try:
        while (state := slurm.report().state) not in scheduler.ENDED:
            said.copy()
            time.sleep(pause := min(1.02 * pause, _LONGEST_POLL_SECONDS))
    except KeyboardInterrupt:
        raise RunError(f"no longer following job {slurm.id}, which goes on; `scancel {slurm.id}` ends it") from None
    said.copy()
    result = exchange.read_result()
    if result is None:
        raise failure_of(slurm, state, exchange)
    return result


def failure_of(slurm: scheduler.SlurmJob, state: str, exchange: Exchange) -> RunError:
    """A job that left no word of its own was killed, or never reached Python, and Slurm's log tells which."""
    if failure := exchange.read_failure():
        return failure
    log = Path(slurm.log or os.devnull)
    text = log.read_text(errors="replace").rpartition("+ set +vx\n")[2] if log.exists() else ""
    last = "".join(f"\n  {line}" for line in text.splitlines()[-8:])
    return RunError(f"Slurm job {slurm.id} ended as {state}{f'. The end of {log}:{last}' if last else ''}")
