"""`vlmkit recipes`."""

import argparse
import dataclasses
import functools
import json
from typing import Any

from vlmkit.cli.commands import add_command
from vlmkit.config import files
from vlmkit.config.compose import recipe_layers
from vlmkit.config.keys import merged
from vlmkit.config.schema import Config
from vlmkit.models.family import read_architecture


def register(subparsers: Any) -> None:
    parser = add_command(subparsers, "recipes", recipes, "List the recipes, or print one as a file to edit.", json=True)
    parser.add_argument("name", nargs="?")


def recipes(arguments: argparse.Namespace) -> int:
    if arguments.name:
        text = files.find("recipe", arguments.name).read_text()
        print(json.dumps(_facts(arguments.name) | {"text": text}) if arguments.json else text.rstrip())
    elif arguments.json:
        print(json.dumps([_facts(name) for name in files.shipped("recipe")]))
    else:
        print(f"{'RECIPE':<20}{'PARAMETERS':>16}{'H100s':>7}  PURPOSE")
        for facts in map(_facts, files.shipped("recipe")):
            print(f"{facts['name']:<20}{facts['parameters']:>16,}{facts['devices']:>7}  {facts['description']}")
        print("\nRehearse any of them here with: vlmkit train recipe=NAME scale=tiny")
    return 0


def _facts(name: str) -> dict[str, Any]:
    # Hydra takes a tenth of a second for each recipe, and a plain merge is enough for these few values.
    config = functools.reduce(merged, recipe_layers(name), dataclasses.asdict(Config()))
    model, first_line = config["model"], files.find("recipe", name).read_text().partition("\n")[0]
    return {
        "name": config["name"],
        "description": first_line.lstrip("# ") if first_line.startswith("#") else "",
        "parameters": model["architecture"] and read_architecture(model["architecture"]).parameters,
        "pretrained": model["pretrained"],
        "devices": config["sized_for"]["nodes"] * config["sized_for"]["devices"],
    }
