"""Folders that are built once and shared by ranks and runs. Any of them can be deleted between runs."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from vlmkit.base.errors import InputError


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vlmkit"
    return Path(os.environ.get("VLMKIT_CACHE") or default).absolute()


def cached_folder(name: str, build: Callable[[Path], object]) -> Path:
    """Return the folder, which appears whole and then never changes. One process builds it while the others wait."""
    folder = cache_root() / name
    partial = folder.with_name(f"{name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{name}.lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                build(partial)
                partial.rename(folder)
    except OSError as error:
        raise InputError(
            f"cannot write the cache in {folder.parent}: {error}; set VLMKIT_CACHE to another folder"
        ) from None
    return folder
