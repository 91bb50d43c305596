"""`vlmkit export`, `report` and `jobs`: the commands that take a run folder."""

import argparse
import dataclasses
import json
import sys
from datetime import timedelta
from typing import Any

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.text import shown, table
from vlmkit.cli.commands import add_command
from vlmkit.config.files import typed_path
from vlmkit.export.request import DTYPES, ExportRequest, checked
from vlmkit.launch.output import quiet_console
from vlmkit.launch.ssh import forward, remote_launcher
from vlmkit.launch.status import ACTIVE, Status, cancel, launch_of, show_log, status
from vlmkit.runs.run import Run


def register(subparsers: Any) -> None:
    parser = add_command(subparsers, "export", export, "Write a checkpoint as a Hugging Face folder, and check it.")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument("--step", metavar="N|best", help="best goes by checkpoint.best_by (default: the latest)")
    parser.add_argument(
        "--dtype", choices=[*DTYPES, *DTYPES.values()], metavar="|".join(DTYPES), help="default: the run's"
    )
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapter for peft, and do not merge it")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT_DIR")
    parser.add_argument("--shard-gb", type=float, default=5, metavar="GB", help="the size of each file (default: 5)")
    parser.add_argument("--skip-logits", action="store_true", help="never load the whole model to compare its logits")

    parser = add_command(subparsers, "report", report, "Write one HTML page of a run, or that compares runs.")
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="finished or live")
    parser.add_argument("--out", metavar="FILE", help="default: report.html, or comparison.html, in the first RUN_DIR")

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


def export(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.shard_gb < 1e6:
        raise InputError(f"--shard-gb {arguments.shard_gb:g} must be a size in gigabytes, such as 5")
    request = ExportRequest(
        run_dir=typed_path("RUN_DIR", arguments.run_dir).resolve(),
        out=typed_path("OUT_DIR", arguments.out_dir),
        step=arguments.step,
        dtype=DTYPES.get(arguments.dtype, arguments.dtype),
        adapter=arguments.adapter,
        overwrite=arguments.overwrite,
        shard_bytes=round(arguments.shard_gb * 1e9),
        compare_logits=not arguments.skip_logits,
    )
    job, destination = checked(request)
    with quiet_console(sys.stdout) as console:
        from vlmkit.engine.backend_choice import hide_transformer_engine

        hide_transformer_engine()  # Before Megatron is imported.
        from vlmkit.export.run import export as export_run

        export_run(request, job, destination, console)
    return 0


def report(arguments: argparse.Namespace) -> int:
    from vlmkit.report.page import write_report  # It imports NumPy, which other commands do without.

    folders = dict.fromkeys(typed_path("RUN_DIR", name).resolve() for name in arguments.run_dirs)
    runs = [Run.open(folder, even_if_damaged=True) for folder in folders]  # The page names damage.
    usual = runs[0].path / ("comparison.html" if runs[1:] else "report.html")
    out = typed_path("--out", arguments.out) if arguments.out else usual
    for warning in write_report(runs, out):
        print(f"Warning: {warning}", file=sys.stderr)
    print(f"Wrote {shown(out)}")
    return 0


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
