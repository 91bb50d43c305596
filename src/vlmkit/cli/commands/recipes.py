"""`vlmkit recipes`."""

import argparse
import json
from pathlib import Path
from typing import Any

from vlmkit.cli.commands import add_command
from vlmkit.config import files
from vlmkit.config.compose import unresolved
from vlmkit.config.search import SearchPath
from vlmkit.models.family import read_architecture


def register(subparsers: Any) -> None:
    parser = add_command(subparsers, "recipes", recipes, "List the recipes, or print one as a file to edit.", json=True)
    parser.add_argument("name", nargs="?")


def recipes(arguments: argparse.Namespace) -> int:
    if arguments.name:
        text = _text(arguments.name)
        print(json.dumps(_facts(arguments.name) | {"text": text}) if arguments.json else text.rstrip())
    elif arguments.json:
        print(json.dumps([_facts(name) for name in files.shipped("recipe")]))
    else:
        print(f"{'RECIPE':<20}{'PARAMETERS':>16}{'H100s':>7}  PURPOSE")
        for facts in map(_facts, files.shipped("recipe")):
            print(f"{facts['name']:<20}{facts['parameters']:>16,}{facts['devices']:>7}  {facts['description']}")
        print("\nRehearse any of them here with: vlmkit train recipe=NAME scale=tiny")
    return 0


def _text(name: str) -> str:
    return files.read_text(Path(str(SearchPath(name).recipe)))


def _facts(name: str) -> dict[str, Any]:
    config = unresolved([f"recipe={name}"])
    model, first_line = config["model"], _text(name).partition("\n")[0].rstrip()
    return {
        "name": config["name"],
        "description": first_line.lstrip("# ") if first_line.startswith("#") else "",
        "parameters": model["architecture"] and read_architecture(model["architecture"]).parameters,
        "pretrained": model["pretrained"],
        "devices": config["sized_for"]["nodes"] * config["sized_for"]["devices"],
    }
