"""The commands, in modules that are each found by their `register` function."""

import argparse
from collections.abc import Callable
from typing import Any

from vlmkit.config.overrides import CONFIG_DIR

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
        hydra = parser.add_argument_group("Hydra's options")
        add_word(hydra, CONFIG_DIR, "-cd", metavar="DIR", help="also look there for recipes and config groups")
        add_word(hydra, "--config-name", "-cn", key="recipe", metavar="NAME", help="the same as recipe=NAME")
        hydra.add_argument("--cfg", "-c", choices=["job"], help="print the composed config, and do nothing else")
        hydra.add_argument("--resolve", action="store_true", help="with --cfg: fill in the interpolations")
        hydra.add_argument("--package", "-p", metavar="KEY", help="with --cfg: print only this part")
    if json:
        parser.add_argument("--json", action="store_true", help="print one JSON value, and nothing else, on stdout")
    return parser


def add_word(parser: argparse._ActionsContainer, *flags: str, key: str | None = None, **options: Any) -> None:
    """Add an option that `main` passes on among the overrides, as KEY=VALUE."""
    parser.add_argument(*flags, dest="words", action="append", type=f"{key or flags[0]}={{}}".format, **options)
