"""`vlmkit train`, `eval` and `verify`: the commands that start ranks."""

import argparse
import json
import sys
from typing import Any

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.hardware import allocation
from vlmkit.cli.commands import add_command, add_word
from vlmkit.config.files import to_yaml
from vlmkit.config.overrides import POINT, sweep_points
from vlmkit.job.job import Job, Task
from vlmkit.launch.ssh import forward_job, remote_launcher
from vlmkit.launch.start import describe_launch, prepare, start
from vlmkit.launch.sweep import run_sweep
from vlmkit.resolve.evaluation import evaluation_words


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers, "train", train, "Check, launch and train. The same command again resumes.", overrides=True
    )
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config and the launch script")
    parser.add_argument("--multirun", "-m", action="store_true", help="one run for each of KEY=A,B,... in turn")
    add_word(parser, POINT, help=argparse.SUPPRESS)
    purpose = "Judge a run folder, a Hugging Face folder or a hub id: vlmkit eval MODEL 'eval.scorers=[anls]'."
    parser = add_command(subparsers, "eval", check, purpose, overrides=True, json=True)
    parser.set_defaults(expand=evaluation_words)
    add_word(parser, "--step", key="eval.step", metavar="N|best", help="0 is before training (default: the latest)")
    add_word(parser, "--predictions", key="eval.predictions", metavar="FILE", help="write each answer and its scores")
    purpose = "Compare a layout and backend with one rank and with transformers."
    add_command(subparsers, "verify", check, purpose, overrides=True, json=True)


def train(arguments: argparse.Namespace) -> int:
    dry_run = arguments.dry_run
    runs = sweep_points(arguments.overrides) if arguments.multirun else [arguments.overrides]
    if launcher := remote_launcher(runs[0]):
        return max(forward_job(launcher, ["train", "--dry-run"] if dry_run else ["train"], words) for words in runs)
    if arguments.multirun and allocation():
        raise InputError("--multirun cannot share the ranks of one srun or torchrun; use launcher=slurm, or a loop")
    jobs = [prepare(words, Task.TRAIN, dry_run) for words in runs]  # All of a sweep is checked before any of it starts.
    if dry_run:
        print("\n---\n".join(map(_as_recipe, jobs)))
        return 0
    if arguments.multirun:
        return run_sweep(jobs)
    result = start(jobs[0], sys.stdout)
    if "stopped" in result and "requeued" not in result:
        print("The same command resumes.")
    return RunError.exit_status if "stopped" in result else 0


def _as_recipe(job: Job) -> str:
    """The script is a comment, so that the output is a recipe."""
    return to_yaml(job.config) + "\n".join(f"# {line}" for line in describe_launch(job).splitlines())


def check(arguments: argparse.Namespace) -> int:
    if launcher := remote_launcher(arguments.overrides):
        command = [arguments.command, "--json"] if arguments.json else [arguments.command]
        return forward_job(launcher, command, arguments.overrides)
    result = start(prepare(arguments.overrides, Task(arguments.command)), sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        print(json.dumps(result))
    if "errors" in result:
        raise InputError(
            "\n".join([*result["errors"], "Mend the scorer, and the same command scores the same answers."])
        )
    return 0 if result.get("passed", True) else RunError.exit_status
