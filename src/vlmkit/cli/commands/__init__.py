"""One module per command, each with a `register` function."""

import argparse
from collections.abc import Callable
from typing import Any

_OVERRIDES = "model.pretrained=MODEL or recipe=NAME, then presets and keys"


def add_command(
    subparsers: Any,
    name: str,
    run: Callable[[argparse.Namespace], int],
    purpose: str,
    *,
    overrides: bool = False,
    json: bool = False,
) -> argparse.ArgumentParser:
    """`run` returns the exit status."""
    parser = subparsers.add_parser(name, help=purpose, description=purpose)
    parser.set_defaults(run=run)
    if overrides:
        parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=_OVERRIDES)
    if json:
        parser.add_argument("--json", action="store_true", help="print one JSON value, and nothing else, on stdout")
    return parser
