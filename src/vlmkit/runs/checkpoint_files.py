"""A checkpoint's folder as files: its state, its checksums, and how it appears and goes. Imports no torch."""

import json
import zlib
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.files import flush_to_disk, read_json, read_versioned, write_whole

CHECKPOINT_FORMAT = 1
STATE_FILE = "state.json"
FILE_BYTES = 1 << 30  # Of tensors in one file, but for a single larger one. A rank holds as much while it writes.
_READ_BYTES = 1 << 24


def read_state(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / STATE_FILE, CHECKPOINT_FORMAT)


def checksum(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as stream:
        while piece := stream.read(_READ_BYTES):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return {"bytes": size, "crc32": crc}


def _state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in state.items() if key != "crc32"}).encode())


def state_damage(folder: Path) -> str | None:
    try:
        state = read_json(folder / STATE_FILE)
    except InputError:
        return f"{STATE_FILE} cannot be read"
    if isinstance(state.get("format"), int):
        read_state(folder)  # A newer format is not damage, and is refused.
    return None if state.get("crc32") == _state_checksum(state) else f"{STATE_FILE} has changed"


def damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Return what is wrong with this rank's share of the files, if anything."""
    if found := state_damage(folder):
        return found
    for name, written in list(read_state(folder)["files"].items())[rank::ranks]:
        try:
            now = checksum(folder / name)
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:  # A fault of the disk or of permissions may pass, so it costs no checkpoint.
            raise RunError(f"{folder / name} cannot be read ({error.strerror}); check the disk and run again") from None
        if now["bytes"] != written["bytes"]:
            return f"{name} has {now['bytes']:,} bytes of {written['bytes']:,}"
        if now != written:
            return f"{name} has changed"
    return None


def partial_folder(folder: Path) -> Path:
    """The name under which a checkpoint is written, and under which it is deleted."""
    return folder.with_name(f".{folder.name}.partial")


def commit(folder: Path, state: dict[str, Any], files: dict[str, dict[str, int]]) -> None:
    """Give a written checkpoint its name. From here on a resume finds it."""
    partial, state = partial_folder(folder), {"format": CHECKPOINT_FORMAT} | state | {"files": files}
    write_whole(partial / STATE_FILE, json.dumps(state | {"crc32": _state_checksum(state)}, indent=2) + "\n")
    flush_to_disk(partial)
    partial.rename(folder)
    flush_to_disk(folder.parent)


def set_aside(folder: Path) -> Path:
    """Keep a damaged checkpoint under a name that no run reads."""
    earlier = len(list(folder.parent.glob(f"{folder.name}.damaged*")))
    return folder.rename(folder.with_name(f"{folder.name}.damaged{f'_{earlier + 1}' * bool(earlier)}"))
