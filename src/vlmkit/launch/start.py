"""Run a job: in this process, as one of the ranks that the user started, on this machine, or through Slurm."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from vlmkit.base.errors import InputError
from vlmkit.base.files import write_whole
from vlmkit.base.hardware import Allocation, allocation, visible_gpus
from vlmkit.base.process import changed, handling, stop_request
from vlmkit.base.text import shown
from vlmkit.config.compose import Command, compose
from vlmkit.config.files import to_yaml
from vlmkit.job.job import Job, Task, check_same, model_identity, training_identity
from vlmkit.job.sources import part_sources
from vlmkit.launch import sbatch, scheduler, slurm
from vlmkit.launch.exchange import Exchange, LocalLauncher, Watch
from vlmkit.launch.local import launch_local, local_script, meeting_point
from vlmkit.launch.output import copy_of, quiet_console
from vlmkit.launch.rank import Hooks, run_rank
from vlmkit.launch.status import Launch, launching, make_logs
from vlmkit.resolve.defaults import SampleSizes
from vlmkit.resolve.downloads import download_data, download_sources
from vlmkit.resolve.evaluation import judges_the_start
from vlmkit.resolve.settle import resolve
from vlmkit.runs.checkpoint_files import state_damage
from vlmkit.training.added_callbacks import check_recipe_callbacks

_SECONDS_FOR_THE_FIRST_RANK = 5


def prepare(asked: Sequence[str] | Command, task: Task, dry_run: bool = False) -> Job:
    """Return the checked job. Inside the user's own srun or torchrun, that decides how many ranks there are."""
    tasks = allocation()
    try:
        command = asked if isinstance(asked, Command) else on_allocation(asked)
        job = resolve(command, task, download=not dry_run, measure=sample_sizes)
        if task == Task.TRAIN:  # Building them takes seconds, which is worth it before a wait in the queue.
            check_recipe_callbacks(job.config, build=is_queued(job) and not dry_run)
        if not dry_run and (is_queued(job) or job.config.model.commits or task == Task.EVAL):
            _check_early(job)
        if is_queued(job) and not dry_run:
            slurm.check_submission(job)
        elif not is_queued(job) and not tasks:
            meeting_point(job)
        # Here the user sees the download, and no GPU waits for it. Ranks with another cache fetch their own.
        if not dry_run and not {"HF_HOME", "HF_HUB_CACHE"} & job.config.launcher.env.keys():
            download_sources(job, has_checkpoint=bool(job.run.saved_steps()) and not judges_the_start(job))
            download_data(job.config.data)
            if is_queued(job) and task != Task.VERIFY:
                job = _with_indexed_data(job)
        return job
    except InputError:
        if tasks and tasks.rank:  # The first rank most likely has the same to say, and its exit ends the rest.
            time.sleep(_SECONDS_FOR_THE_FIRST_RANK)
        raise


def on_allocation(words: Sequence[str]) -> Command:
    command = compose(words)
    if not (tasks := allocation()):
        return command
    for key, count in tasks.keys().items():
        if command.typed.get(key) not in (None, count):
            raise InputError(f"{key}={command.typed[key]}, but {tasks.starter} has started {count}; leave the key out")
    return compose([*words, *(f"{key}={count}" for key, count in tasks.keys().items())])


def _check_early(job: Job) -> None:
    """Refuse now what the ranks would refuse after a download or a wait in the queue, as far as that needs no data."""
    if judges_the_start(job):
        return
    checkpoint = job.run.latest_checkpoint()
    if checkpoint and job.task != Task.VERIFY and not state_damage(checkpoint):
        identity = training_identity(job) if job.task == Task.TRAIN and is_queued(job) else model_identity(job)
        check_same(checkpoint, identity, prefix=("model.", *identity))
    elif not checkpoint and job.task == Task.EVAL and not part_sources(job.config.model):
        raise InputError(f"{job.run.path} has no checkpoint to evaluate; train first, or set run.dir")


def _with_indexed_data(job: Job) -> Job:
    """Read the data now, so that no GPU waits for its index, and no bad line for its turn in the queue."""
    config, launcher = job.config, job.config.launcher
    cache = {name: str(value) for name, value in launcher.env.items() if name == "VLMKIT_CACHE"}
    with quiet_console(sys.stderr) as console, changed(os.environ, cache):
        from vlmkit.engine.inputs import checked_corpora, task_encoder, total_steps, warning_of_few_steps
        from vlmkit.engine.steps import build_objective
        from vlmkit.objectives.second_model import check_second_model
        from vlmkit.scoring.panel import Panel

        if not (launcher.container or launcher.python or launcher.setup):  # Then the ranks import what we can.
            build_objective(config)
            Panel(config.eval)
        splits = ("train", "val") if job.task == Task.TRAIN else ("val",)
        corpora = checked_corpora(job, encoder := task_encoder(job), splits, console.say)
        check_second_model(job, encoder)
        if (train := corpora.get("train")) and (warning := warning_of_few_steps(config, total_steps(config, train))):
            console.say(f"Warning: {warning}.")
    indexes = [member.index for corpus in corpora.values() for member in corpus.members]
    folders = {Path(folder) for index in indexes for folder in index.media_folders}
    folders |= {file.parent for index in indexes for file in index.source.files()}
    return replace(job, data_folders=tuple(folders))


def is_queued(job: Job) -> bool:
    return job.config.launcher.kind == "slurm" and not allocation()


def start(job: Job, stream: TextIO, hooks: Hooks | None = None) -> dict[str, Any]:
    """Return the task's result. What it says to the user goes to `stream`, and all else to its logs.

    `hooks` reach only a rank that runs in this process.
    """
    with copy_of(stream) as out:
        if is_queued(job):
            submitted, exchange = submit(job, out)
            if job.task == Task.TRAIN and not job.config.launcher.wait:
                return {}
            return slurm.follow(submitted, exchange, out)
        with handling((signal.SIGUSR1,), stop_request.note):
            tasks = allocation()
            result = _join(job, tasks, out, hooks) if tasks else _run_here(job, out, hooks)
            if (
                result.get("stopped") == "SIGUSR1"
                and not job.config.launcher.node_rank
                and (own := scheduler.own_job())
            ):
                print(f"Requeueing job {own.id}.", file=out, flush=True)
                own.requeue()
                result["requeued"] = True
        return result


def submit(job: Job, out: TextIO) -> tuple[scheduler.SlurmJob, Exchange]:
    exchange, run, trains = Exchange.new(job), job.run, job.task == Task.TRAIN
    with launching(run) if trains else contextlib.nullcontext():
        make_logs(run, exchange)
        exchange.open()
        submitted = slurm.submit(job, exchange)
        if trains:
            Launch(exchange.folder.name, submitted, submitted=True).record(run)
            if not run.config.exists():
                write_whole(run.config, to_yaml(job.config))
    lines = [f"Submitted Slurm job {submitted.id}", f"Log: {submitted.log}"]
    if trains:
        lines.append(f"Next: {shlex.join(['vlmkit', 'jobs', 'status', shown(run.path)])}")
    print("\n".join(lines), file=out, flush=True)
    return submitted, exchange


def _run_here(job: Job, out: TextIO, hooks: Hooks | None) -> dict[str, Any]:
    point, node = meeting_point(job), job.config.launcher.node_rank
    with _exchange(job, point and f"{point[0]}_{point[1]}", leads=not node) as exchange:
        if point:
            role = "Its progress shows on node 0." if node else "Waiting for the others."
            print(f"Node {node} of {job.config.launcher.nodes}, at {point[0]}:{point[1]}. {role}", file=out, flush=True)
        if job.layout.world > 1:
            return launch_local(job, exchange, out)
        with copy_of(sys.stderr) as errors:
            return run_rank(Watch(job, exchange, 0, errors), out, out.isatty(), hooks)


def _join(job: Job, tasks: Allocation, out: TextIO, hooks: Hooks | None) -> dict[str, Any]:
    with _exchange(job, tasks.name, leads=tasks.rank == 0) as exchange, copy_of(sys.stderr) as errors:
        watch = Watch(job, exchange, tasks.rank, errors)
        watch.old_failure = watch.failure_stamp()  # The first rank may not have cleared it yet.
        idle = len(visible_gpus()) - (job.config.launcher.devices or 1)
        if tasks.rank == 0 and idle > 0 and job.config.launcher.accelerator == "cuda":
            print(
                f"Warning: {idle} GPUs on each node are idle; have {tasks.starter} start one task for each.", file=out
            )
        if tasks.binds_gpus and (job.config.launcher.devices or 1) > 1:
            _do_without_peer_gpus(out if tasks.rank == 0 else None)
        result = run_rank(watch, out, interactive=False, hooks=hooks)
    if tasks.rank:  # The first rank's output and exit status speak for all.
        watch.exit(0)
    return result


def _do_without_peer_gpus(out: TextIO | None) -> None:
    """NCCL would open the memory of GPUs that Slurm has hidden from this rank."""
    for name, value in {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}.items():
        os.environ.setdefault(name, value)
    if out:
        slow = "each task sees only its own GPU, so they talk through host memory, which is slow"
        print(f"Warning: {slow}; ask for --gpus-per-node, with no --gpus-per-task or --gpu-bind.", file=out, flush=True)


@contextlib.contextmanager
def _exchange(job: Job, meeting: str | None, leads: bool) -> Iterator[Exchange]:
    """On one machine only training writes to the run folder, and other logs are kept only if a message names them."""
    trains = job.task == Task.TRAIN
    if not trains and not meeting:
        exchange = Exchange(Path(tempfile.mkdtemp(prefix=f"vlmkit-{job.task}-")))
        try:
            yield exchange
        except (InputError, KeyboardInterrupt):
            shutil.rmtree(exchange.folder)
            raise
        shutil.rmtree(exchange.folder)
        return
    exchange = Exchange.new(job, meeting)
    with launching(job.run) if trains and leads else contextlib.nullcontext():
        make_logs(job.run, exchange)
        if leads:
            exchange.open()
        if leads and trains:
            Launch(exchange.folder.name, scheduler.own_job()).record(job.run)
        yield exchange


def describe_launch(job: Job) -> str:
    exchange, launcher = Exchange.new(job), job.config.launcher
    if tasks := allocation():
        return f"This is one of {tasks.world} ranks that {tasks.starter} has started: there is no launch script."
    if is_queued(job):
        script = slurm.batch_script(job, exchange)
        return f"sbatch gets:\n{script}\n\nEach rank runs ranks.sh:\n{sbatch.slurm_rank_script(job, exchange)}"
    if job.layout.world == 1:
        return "One rank, in the calling process: there is no launch script."
    script = local_script(job, exchange, LocalLauncher(Path("TEMPORARY_FOLDER")))
    return f"NeMo-Run starts {launcher.devices} ranks with torchrun, each running:\n{script}"


def sample_sizes(job: Job) -> SampleSizes | None:
    """The ranks find the index in the cache. Bad samples are theirs to report, and None means that all are bad."""
    launcher, tasks = job.config.launcher, allocation()
    if launcher.kind == "local":  # A lone rank runs in this process, and torch reads its variables as it loads.
        os.environ.update({name: str(value) for name, value in launcher.env.items()})
    with quiet_console(sys.stderr) as console:
        import numpy as np

        from vlmkit.data.corpus import is_demo, open_corpus, sample_lots, split_sources
        from vlmkit.engine.inputs import task_encoder

        corpus = open_corpus("train", task_encoder(job), print if tasks and tasks.rank else console.say)
    if not (corpus and len(corpus.lengths)):
        return None
    data, indexes = job.config.data, [member.index for member in corpus.members]
    has_validation = is_demo(data, "train") or split_sources(data, "val")
    lots = None if has_validation else np.concatenate(sample_lots(indexes, data))
    return SampleSizes(corpus.lengths, corpus.image_tokens()[:, 0], lots)
