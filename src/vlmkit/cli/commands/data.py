"""`vlmkit data check`, `show` and `prepare`."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError, RunError
from vlmkit.cli.commands import add_command
from vlmkit.config.compose import compose
from vlmkit.config.objectives import wanted_by
from vlmkit.job.job import Task
from vlmkit.launch.output import quiet_console
from vlmkit.launch.start import sample_sizes
from vlmkit.resolve.data import checked_data
from vlmkit.resolve.settle import settle


def register(subparsers: Any) -> None:
    purpose = "Find bad samples, show what is supervised, or write Energon shards."
    actions = subparsers.add_parser("data", help=purpose, description=purpose).add_subparsers(
        dest="action", required=True, metavar="ACTION"
    )
    add_command(actions, "check", check, "Read every sample, and list each problem.", overrides=True, json=True)
    parser = add_command(actions, "show", show, "Display samples as the model sees them.", overrides=True)
    parser.add_argument("-n", "--samples", type=int, default=10, metavar="N", help="how many to show (default: 10)")
    parser.add_argument(
        "--line", type=int, action="append", default=[], help="show the sample on this line; repeatable"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with the images and their boxes")
    parser = add_command(actions, "prepare", prepare, "Write the data as Energon shards.", overrides=True)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def check(arguments: argparse.Namespace) -> int:
    job = settle(arguments.overrides, measure=sample_sizes)
    with quiet_console(sys.stderr if arguments.json else sys.stdout) as console:
        from vlmkit.cli.data_commands import check_data

        result = check_data(job, console)
    if arguments.json:
        print(json.dumps(result))
    return RunError.exit_status if result["problems"] else 0


def show(arguments: argparse.Namespace) -> int:
    if arguments.samples < 1:
        raise InputError(f"--samples {arguments.samples} must be at least 1")
    job = settle(arguments.overrides)
    with quiet_console(sys.stdout) as console:
        from vlmkit.cli.data_commands import show_data

        colour = console.interactive and not os.environ.get("NO_COLOR")
        show_data(job, console, arguments.samples, arguments.line, arguments.html, colour)
    return 0


def prepare(arguments: argparse.Namespace) -> int:
    # Shards serve every model, so only the data keys matter, and the objective's kind of sample.
    config = compose(["recipe=demo", *arguments.overrides]).config
    data, wanted = checked_data(config.data, Task.TRAIN), wanted_by(config)
    with quiet_console(sys.stdout) as console:
        from vlmkit.cli.data_commands import prepare_data

        prepare_data(data, wanted, console, arguments.out)
    return 0
