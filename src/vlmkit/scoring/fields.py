"""The fields of an answer in JSON."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

Fields = dict[str, list[str]]  # The values under each dotted path. A list's items share their path.

_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, strict=False)
_START = re.compile(r"```\w*\s*(?=[{\[])|\A[^{\[]*(?=[{\[])")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,4})?")


def fields_in(text: str) -> Fields | None:
    """Read the JSON in a code fence, or else at the first bracket. Return None if there is none."""
    for start in reversed(list(_START.finditer(text))):
        try:
            fields: Fields = defaultdict(list)
            for path, value in _leaves(_DECODER.raw_decode(text, start.end())[0], ""):
                fields[path] += [value] if value else []
            return dict(fields)
        except (ValueError, RecursionError):
            continue
    return None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, "" if value is None else json.dumps(value) if isinstance(value, bool) else value.strip()


def _values(fields: Fields, path: str) -> Counter[str | Decimal]:
    return Counter(Decimal(text) if _NUMBER.fullmatch(text) else text for text in fields.get(path, ()))


def is_right(path: str, given: Fields, wanted: Fields) -> bool:
    return _values(given, path) == _values(wanted, path)


def f1(given: Fields, wanted: Fields) -> float:
    shared = sum((_values(given, path) & _values(wanted, path)).total() for path in wanted)
    count = sum(map(len, (*given.values(), *wanted.values())))
    return 2 * shared / count if count else 1.0
