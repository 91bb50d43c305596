"""Read JSON with a clear error, and write files that survive a crash."""

import errno
import json
import os
import uuid
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}; restore it from its source") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; restore it from its source")
    return content


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file so that a reader, or a crash, sees the old content or the new."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's list of names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by vlmkit; choose another folder")
    if content["format"] > newest:
        raise InputError(f"{path} has format {content['format']}, from a newer vlmkit; upgrade to open it")
    return content


def update_json(file: Path, content: dict[str, Any]) -> None:
    """A file that has this content already stays as its publisher wrote it."""
    if not file.is_file() or read_json(file) != content:
        file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
