"""`vlmkit train`."""

import argparse
import sys
from typing import Any

from vlmkit.cli.commands import add_command
from vlmkit.config.files import to_yaml
from vlmkit.launch.start import describe_launch, start
from vlmkit.planning.job import Task
from vlmkit.planning.resolve import resolve


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers, "train", train, "Check, launch and train. The same command again resumes.", overrides=True
    )
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config and the launch script")


def train(arguments: argparse.Namespace) -> int:
    job = resolve(arguments.overrides, Task.TRAIN, download=not arguments.dry_run)
    if arguments.dry_run:  # The script is a comment, so that the output is a recipe.
        print(to_yaml(job.config) + "\n".join(f"# {line}" for line in describe_launch(job).splitlines()))
    else:
        start(job, sys.stdout)
    return 0
