"""`vlmkit doctor`. Imports are tried in other processes, as a broken library can end the one that loads it."""

import argparse
import platform
import subprocess
import sys
from importlib import metadata
from typing import Any

from vlmkit.base.hardware import host_memory, usable_cores, visible_gpus
from vlmkit.cli.commands import add_command
from vlmkit.runs.run import PACKAGES

_PROBE_SECONDS = 300
_TRAINING = "import sys; sys.modules['transformer_engine'] = None; import vlmkit.training.run"
_CUDA = "import sys, torch; torch.cuda.is_available() or sys.exit(f'torch {torch.__version__} cannot use the GPUs')"
_TE = "import sys, vlmkit.engine.backend_choice as choice; sys.exit(choice.transformer_engine_fault())"


def register(subparsers: Any) -> None:
    add_command(subparsers, "doctor", doctor, "Show what is installed, and what each backend needs.")


def doctor(arguments: argparse.Namespace) -> int:
    gpus = visible_gpus()
    _row("Python", platform.python_version())
    for package in (*PACKAGES, "hydra-core", "nemo-run"):
        _row(package, _version(package))
    _row("CPU", f"{usable_cores()} cores, {host_memory() / 2**30:.1f} GiB")
    _row("GPUs", ", ".join(f"{gpu.name} ({gpu.memory / 2**30:.0f} GiB)" for gpu in gpus) or "none, so runs use the CPU")
    print()
    training = _fault(_TRAINING) or (_fault(_CUDA) if gpus else None)
    _row("backend torch", f"BROKEN: {training}. Reinstall with `make install`" if training else "ready")
    lacks = [lack for lack in (None if gpus else "there is no NVIDIA GPU", _fault(_TE)) if lack]
    _row("backend te", f"unavailable: {'; '.join(lacks)}" if lacks else "ready")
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
    """Return the last thing that the code said, if it failed."""
    try:
        probe = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_SECONDS} seconds"
    return (probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"])[-1] if probe.returncode else None
