"""A sample's keys while they are being read. Whatever is never taken is reported as not read."""

from collections.abc import Iterable
from typing import Any

from vlmkit.data.conversation import SampleError
from vlmkit.data.readers.finder import MediaFinder
from vlmkit.data.readers.record import Blank, RawSample, by_lower_key, plain_key, quoted

_COLUMNS_SHOWN = 12


class Row:
    def __init__(self, raw: RawSample, finder: MediaFinder, ignored: Iterable[str]) -> None:
        self.finder, self.notes, self._as_written = finder, list(raw.notes), raw.fields
        filled = by_lower_key(raw.fields)
        self.cells = dict.fromkeys(map(plain_key, raw.fields)) | filled  # All of them, also the empty ones.
        self.fields = {key: value for key, value in filled.items() if not isinstance(value, Blank)}  # Not yet taken.
        self.set_aside = {key: self.fields.pop(key) for key in ignored if key in self.fields}  # At the user's word.
        self.accepted: list[Any] = []  # The rival answers, of which one is learnt.

    def named(self, name: str, key: str) -> Any:
        """Take the column that the data key `key` names."""
        if plain_key(name) not in self.cells:
            raise SampleError(f'has no "{name}"; add it, or correct {key}. {self.shown()}')
        self.fields.pop(plain_key(name), None)
        return None if isinstance(value := self.cells[plain_key(name)], Blank) else value

    def spelt(self, key: str) -> str:
        """A key as the file has it."""
        return next((str(name).strip() for name in self._as_written if plain_key(name) == key), key)

    def shown(self) -> str:
        cells = [f"{name} = {quoted(value)}" for name, value in self._as_written.items()]
        more = f" and {len(cells) - _COLUMNS_SHOWN} more" if len(cells) > _COLUMNS_SHOWN else ""
        return f"Its columns are {', '.join(cells[:_COLUMNS_SHOWN]) or 'none'}{more}"
