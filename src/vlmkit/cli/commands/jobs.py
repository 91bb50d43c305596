"""`vlmkit jobs status|logs|cancel`."""

import argparse
import dataclasses
import json
import sys
from datetime import timedelta
from typing import Any

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.text import shown, table
from vlmkit.cli.commands import add_command
from vlmkit.launch.ssh import forward, remote_launcher
from vlmkit.launch.status import ACTIVE, Status, cancel, launch_of, show_log, status
from vlmkit.runs.run import Run


def register(subparsers: Any) -> None:
    purpose = "Follow or stop a run."
    actions = subparsers.add_parser("jobs", help=purpose, description=purpose).add_subparsers(
        dest="action", required=True, metavar="ACTION"
    )
    parsers = (
        add_command(actions, "status", jobs, "State, step, loss and time left. Exits 1 if it failed.", json=True),
        add_command(actions, "logs", jobs, "What the run has printed."),
        add_command(actions, "cancel", jobs, "Have the run save and stop, and take it out of the queue."),
    )
    for parser in parsers:
        parser.set_defaults(json=False, follow=False, seconds=None)
        parser.add_argument("run_dir", metavar="RUN_DIR")
        parser.add_argument("overrides", nargs="*", metavar="launcher=PROFILE", help="to ask a login node over SSH")
    parsers[1].add_argument("--follow", "-f", action="store_true", help="go on until the run ends")
    parsers[2].add_argument("--seconds", type=int, default=300, help="how long to wait for the save (default 300)")


def jobs(arguments: argparse.Namespace) -> int:
    if arguments.overrides:
        return _over_ssh(arguments)
    run = Run.open(arguments.run_dir)
    launch = launch_of(run)
    if arguments.action == "logs":
        show_log(run, launch, sys.stdout, arguments.follow)
        return 0
    now = status(run, launch)
    if arguments.action == "cancel":
        if now.state not in (*ACTIVE, "unknown"):
            print(f"There is nothing to cancel: {shown(run.path)} is {now.state}.")
            return 0
        cancel(run, launch, arguments.seconds)
        now = status(run, launch)
    print(json.dumps(dataclasses.asdict(now)) if arguments.json else _described(now))
    return RunError.exit_status if now.error else 0


def _over_ssh(arguments: argparse.Namespace) -> int:
    if not (launcher := remote_launcher(arguments.overrides)):
        raise InputError("`vlmkit jobs` takes keys only to reach a login node; set launcher.ssh_host, or give none")
    flags = [f"--{name}" for name in ("json", "follow") if getattr(arguments, name)]
    if arguments.action == "cancel":
        flags.append(f"--seconds={arguments.seconds}")
    return forward(launcher, ["jobs", arguments.action, *flags, "--", arguments.run_dir])


def _described(now: Status) -> str:
    slurm = ", ".join(filter(None, (now.slurm_state, now.slurm_reason)))
    left = [f"{timedelta(seconds=round(now.seconds_left))} of training"] if now.seconds_left else []
    if now.slurm_time_left:
        left.append(f"{now.slurm_time_left} until Slurm's limit")
    lines = {
        "State": f"{now.state} (Slurm job {now.job_id}: {slurm})" if now.job_id else now.state,
        "Step": f"{now.step:,}" + (f" of {now.steps:,}" if now.steps else ""),
        "Loss": "" if now.loss is None else f"{now.loss:.4f}",
        "Time left": ", ".join(left),
        "Saved": f"step {now.checkpoint:,}" if now.checkpoint else "nothing yet",
        "Log": shown(now.log),
        "Error": now.error or "",
    }
    return table([(label, text) for label, text in lines.items() if text])
