"""A sample that is several files: the parts of a shard, or an image with a text beside it."""

from collections.abc import Mapping
from typing import Any

from vlmkit.data.conversation import Media, SampleError
from vlmkit.data.readers.containers.streams import decoded
from vlmkit.data.readers.record import RawSample, parse_json, plain_key

_TEXT_SUFFIXES = ("txt", "text", "caption", "cls")


def is_text_part(name: str) -> bool:
    return name.rpartition(".")[2].lower() in ("json", *_TEXT_SUFFIXES)


def part_value(name: str, content: bytes) -> Any:
    text = decoded(content, f"{name} part")
    return parse_json(text, f"mend its {name} part") if name.lower().endswith("json") else text


def sample_of_parts(values: Mapping[str, Any], media: dict[str, Media], is_sealed: bool = False) -> RawSample:
    """The `json` part is the row, and each other part is a column of it. One of `media` stands for itself, by name."""
    row = values.get("json", {})
    if isinstance(row, list):
        row = {"conversations": row}
    if not isinstance(row, dict):
        raise SampleError("its json part is neither an object nor a list of messages; mend it")
    taken, row = set(map(plain_key, row)), dict(row)
    for name, value in values.items():
        if name != "json":
            column = name.removesuffix(".json")
            row[f"{name} part" if plain_key(column) in taken else column] = _without_line_end(value)
    return RawSample(row, media, is_sealed=is_sealed)


def _without_line_end(value: Any) -> Any:
    """Editors end a file with one."""
    return value.replace("\r\n", "\n").rstrip("\n") if isinstance(value, str) else value
