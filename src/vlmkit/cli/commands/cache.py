"""`vlmkit cache`: what is kept between runs."""

import argparse
import json
import time
from typing import Any

from vlmkit.base.text import table
from vlmkit.cli.commands import add_command
from vlmkit.data.cache import Entry, cache_root, entries

_DAY_SECONDS = 86_400


def register(subparsers: Any) -> None:
    parser = add_command(subparsers, "cache", cache, "List or clear cached indexes and image features.", json=True)
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("--older-than", type=float, default=0, metavar="DAYS", help="only those unused for so long")


def cache(arguments: argparse.Namespace) -> int:
    before = time.time() - arguments.older_than * _DAY_SECONDS
    found = [entry for entry in entries() if not arguments.older_than or entry.last_used < before]
    clears = arguments.action == "clear"
    busy = [entry for entry in found if clears and not entry.remove()]
    shown = [entry for entry in found if entry not in busy]
    if arguments.json:
        print(json.dumps([vars(entry) | {"folder": str(entry.folder)} for entry in shown]))
        return 0
    if shown:
        print(table([("SIZE", "LAST USED", "HOLDS"), *map(_row, shown)], right={0}))
    places = " and ".join(dict.fromkeys(str(entry.folder.parent) for entry in found)) or cache_root()
    total = f"{_megabytes(sum(entry.bytes for entry in shown))} in {places}"
    print(f"Cleared {total}" if clears else f"{total}; `vlmkit cache clear` frees it")
    for entry in busy:
        print(f"Kept {entry.what}, which a job is using")
    return 0


def _row(entry: Entry) -> tuple[str, str, str]:
    return _megabytes(entry.bytes), time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)), entry.what


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
