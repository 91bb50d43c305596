"""What scorers get of a sample besides its turns: all its accepted answers, and its own columns."""

import json
from typing import Any

from PIL import Image

from vlmkit.data.conversation import SampleError
from vlmkit.data.readers.columns import CHAT_KEYS
from vlmkit.data.readers.record import RawSample, as_text, is_number, maybe_list, parse_json, plain_key
from vlmkit.data.readers.row import Row

SCORING_KEY = "for_scorers"  # In our own shards: both, as the text of a JSON object.
_LONGEST_PATH = 1024


def for_scorers(row: Row, raw: RawSample) -> dict[str, Any]:
    """Call this once the turns are read."""
    if (stored := row.fields.pop(SCORING_KEY, None)) is not None:
        kept = parse_json(stored, f'remove "{SCORING_KEY}"') if isinstance(stored, str) else None
        if not isinstance(kept, dict) or list(map(type, kept.values())) != [list, dict]:
            raise SampleError(f'"{SCORING_KEY}" is a name that `vlmkit data prepare` uses; rename it')
        return dict(zip(("references", "columns"), kept.values(), strict=True))
    cells = {str(key): value for key, value in (raw.fields | raw.unread).items() if plain_key(key) not in CHAT_KEYS}
    columns = {key: value for key, value in cells.items() if not _is_embedded(value, row)}
    if listed := _texts(maybe_list(row.fields.get("answers"))):  # Beside the one that is learnt.
        del row.fields["answers"]
    return {"references": _texts(row.accepted) or listed, "columns": _as_json(columns)}


def _texts(answers: Any) -> list[str]:
    if not isinstance(answers, list):
        return []
    plain = (each.get("answer") if isinstance(each, dict) else each for each in answers)
    return [as_text(each) for each in plain if is_number(each) or (isinstance(each, str) and each.strip())]


def _is_embedded(value: Any, row: Row) -> bool:
    if isinstance(value, list | dict):
        return any(_is_embedded(each, row) for each in (value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return len(value) > _LONGEST_PATH and bool(row.finder.kind(value))
    return isinstance(value, bytes | Image.Image)


def _as_json(columns: dict[str, Any]) -> dict[str, Any]:
    """A date, say, becomes its text."""
    return json.loads(
        json.dumps(columns, skipkeys=True, default=lambda value: float(value) if is_number(value) else str(value))
    )
