"""Read the rows of a Parquet file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmkit.data.conversation import Problem
from vlmkit.data.readers.record import BrokenFile, RawSample, Record

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class RowRecord(Record):
    row: dict[str, Any]

    def read(self) -> RawSample:
        return RawSample(_without_nulls(self.row), {})


def read_parquet(path: Path) -> Iterator[Record | Problem]:
    import pyarrow.parquet  # Starts threads of its own, so only where it is needed.

    number = 0
    try:
        with pyarrow.parquet.ParquetFile(str(path), buffer_size=2**20, pre_buffer=False) as table:
            for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield RowRecord(str(path), number, 0, batch.nbytes // batch.num_rows, row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        reason = f"cannot be read as Parquet ({str(error).strip()[:200]}); copy or write it again"
        yield BrokenFile(str(path), number + 1, reason)


def count_rows(path: Path) -> int:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_metadata(str(path)).num_rows
    except (pyarrow.ArrowException, OSError):
        return 0  # Reading the file says why.


def _without_nulls(value: Any) -> Any:
    """A column gives each of its rows the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
