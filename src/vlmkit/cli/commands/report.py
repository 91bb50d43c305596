"""`vlmkit report`."""

import argparse
import sys
from typing import Any

from vlmkit.base.text import shown
from vlmkit.cli.commands import add_command
from vlmkit.config.files import typed_path
from vlmkit.report.page import write_report
from vlmkit.runs.run import Run


def register(subparsers: Any) -> None:
    parser = add_command(subparsers, "report", report, "Write one HTML page of a run, finished or live.")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("--out", metavar="FILE", help="where the page goes (default: RUN_DIR/report.html)")


def report(arguments: argparse.Namespace) -> int:
    run = Run.open(typed_path("RUN_DIR", arguments.run_dir).resolve(), even_if_damaged=True)  # The page names damage.
    out = typed_path("--out", arguments.out) if arguments.out else run.path / "report.html"
    for warning in write_report(run, out):
        print(f"Warning: {warning}", file=sys.stderr)
    print(f"Wrote {shown(out)}")
    return 0
