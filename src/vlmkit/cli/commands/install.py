"""`vlmkit recipes` and `doctor`: what this installation has."""

import argparse
import json
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from vlmkit.base.hardware import host_memory, usable_cores, visible_gpus, why_torch_cannot_use
from vlmkit.cli.commands import add_command
from vlmkit.config import files
from vlmkit.config.compose import unresolved
from vlmkit.config.search import SearchPath
from vlmkit.models.family import read_architecture
from vlmkit.runs.run import PACKAGES

_PROBE_SECONDS = 300
_TRAINING = "import sys; sys.modules['transformer_engine'] = None; import vlmkit.training.run"
_CUDA = "import sys, torch; torch.cuda.is_available() or sys.exit(f'torch {torch.__version__} cannot use the GPUs')"
_TE = "import sys, vlmkit.engine.backend_choice as choice; sys.exit(choice.transformer_engine_fault())"
_ATTENTION = "import vlmkit.engine.backend_choice as choice; print(choice.attention_kernels())"


def register(subparsers: Any) -> None:
    parser = add_command(subparsers, "recipes", recipes, "List the recipes, or print one as a file to edit.", json=True)
    parser.add_argument("name", nargs="?")

    add_command(subparsers, "doctor", doctor, "Show what is installed, and what each backend needs.")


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


def doctor(arguments: argparse.Namespace) -> int:
    gpus = visible_gpus()
    _row("Python", platform.python_version())
    for package in (*PACKAGES, "hydra-core", "nemo-run"):
        _row(package, _version(package))
    _row("CPU", f"{usable_cores()} cores, {host_memory() / 2**30:.1f} GiB")
    _row("GPUs", ", ".join(f"{gpu.name} ({gpu.memory / 2**30:.0f} GiB)" for gpu in gpus) or "none, so runs use the CPU")
    print()
    training = _fault(_TRAINING) or (_fault(_CUDA) if gpus else None)
    training = f"{training}. Reinstall with `make install`" if training else why_torch_cannot_use(gpus)
    _row("backend torch", f"BROKEN: {training}" if training else "ready")
    lacks = [lack for lack in (None if gpus else "there is no NVIDIA GPU", _fault(_TE)) if lack]
    _row("backend te", f"unavailable: {'; '.join(lacks)}" if lacks else "ready")
    if gpus and not training:
        works, said = _probe(_ATTENTION)
        _row("attention", said if works else f"unknown: {said}")
    launcher = _fault("import nemo_run")
    _row(
        "several ranks",
        f"unavailable: {launcher}. Install nemo-run with 'leptonai>=0.26.6,<0.28'" if launcher else "ready",
    )
    return 1 if training else 0


def _row(label: str, text: str) -> None:
    print(f"{label:<18}{text}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _fault(code: str) -> str | None:
    works, said = _probe(code)
    return None if works else said


def _probe(code: str) -> tuple[bool, str]:
    """Return whether the code ran, and the last thing it said. A broken library can end the process that loads it."""
    try:
        probe = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_PROBE_SECONDS} seconds"
    said = probe.stderr if probe.returncode else probe.stdout
    return not probe.returncode, (said.strip().splitlines() or [f"exit status {probe.returncode}"])[-1]
