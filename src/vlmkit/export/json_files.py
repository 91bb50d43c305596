"""The JSON files of an export."""

import json
from pathlib import Path
from typing import Any

from vlmkit.base.files import read_json


def update_json(file: Path, content: dict[str, Any]) -> None:
    """A file that has this content already stays as its publisher wrote it."""
    if not file.is_file() or read_json(file) != content:
        file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
