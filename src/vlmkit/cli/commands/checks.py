"""`vlmkit eval` and `vlmkit verify`."""

import argparse
import json
import sys
from typing import Any

from vlmkit.base.errors import RunError
from vlmkit.cli.commands import add_command
from vlmkit.job.job import Task
from vlmkit.launch.ssh import forward_job, remote_launcher
from vlmkit.launch.start import prepare, start


def register(subparsers: Any) -> None:
    for name, purpose in (
        ("eval", "Loss on data.val of the latest checkpoint, or of model.pretrained."),
        ("verify", "Compare a layout and backend with one rank and with transformers."),
    ):
        add_command(subparsers, name, check, purpose, overrides=True, json=True)


def check(arguments: argparse.Namespace) -> int:
    if launcher := remote_launcher(arguments.overrides):
        command = [arguments.command, "--json"] if arguments.json else [arguments.command]
        return forward_job(launcher, command, arguments.overrides)
    result = start(prepare(arguments.overrides, Task(arguments.command)), sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        print(json.dumps(result))
    return 0 if result.get("passed", True) else RunError.exit_status
