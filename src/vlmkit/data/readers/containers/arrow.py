"""Read Parquet and Arrow, with the column types that Hugging Face's `datasets` adds to them."""

import json
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vlmkit.base.errors import one_line
from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.paths import MAX_SAMPLE_BYTES
from vlmkit.data.readers.record import (
    BrokenFile,
    ClassName,
    RawSample,
    ReadRecord,
    Record,
    TableHints,
    Unreadable,
    parse_json,
)

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 64, 64 * 2**20
_Convert = Callable[[Any], Any]


def read_parquet(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    return _records(path, "Parquet", _parquet_batches(path))


def read_arrow(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    return _records(path, "Arrow", _arrow_batches(path))


def count_rows(path: Path) -> int:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_metadata(str(path)).num_rows
    except (pyarrow.ArrowException, OSError):
        return 0  # Reading the file says why.


def _rows_at_once(size: int, rows: int) -> int:
    if size > rows * MAX_SAMPLE_BYTES:
        raise SampleError(f"has rows of more than the limit of {MAX_SAMPLE_BYTES:,} bytes; keep such media in files")
    return max(1, min(_ROWS_AT_ONCE, rows * _BYTES_AT_ONCE // max(1, size)))


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # Starts threads of its own, so only where it is needed.

    with pyarrow.parquet.ParquetFile(str(path), buffer_size=2**20, pre_buffer=False) as table:
        for number in range(table.num_row_groups):
            if (group := table.metadata.row_group(number)).num_rows:
                rows = _rows_at_once(group.total_byte_size, group.num_rows)
                yield from table.iter_batches(rows, [number], use_threads=False)


def _arrow_batches(path: Path) -> Iterator[Any]:
    """The file is mapped, since one batch may be all of it."""
    import pyarrow

    with path.open("rb") as stream:
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if mapped[:6] == b"ARROW1":
        reader = pyarrow.ipc.open_file(pyarrow.py_buffer(mapped), options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped), options=options)
    texts = (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary())
    for batch in filter(len, batches):
        batch.validate()
        rows = _rows_at_once(batch.nbytes, len(batch))
        for start in range(0, len(batch), rows):
            piece = batch.slice(start, rows)
            for whole, own in zip(batch.columns, piece.columns, strict=True):  # The reader trusts the file's offsets.
                if pyarrow.types.is_primitive(own.type) or own.type in texts:
                    own.validate(full=True)
                elif not start:  # A slice of a nested column would be checked whole, each time.
                    whole.validate(full=True)
            yield piece
            mapped.madvise(mmap.MADV_DONTNEED)  # Or each page that was read would stay with this process.


def _records(path: Path, kind: str, batches: Iterator[Any]) -> Iterator[Record | Problem]:
    import pyarrow

    file, number, converters = str(path), 0, None
    try:
        for batch in batches:
            converters = _converters(batch.schema) if converters is None else converters
            size = batch.nbytes // len(batch)
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                row.update({name: convert(row[name]) for name, convert in converters.items() if row[name] is not None})
                number += 1
                yield ReadRecord(file, number, 0, size, RawSample(row))
    except SampleError as error:
        yield BrokenFile(file, number + 1, str(error))
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        yield BrokenFile(file, number + 1, f"cannot be read as {kind} ({one_line(error)}); copy or write it again")


def _converters(schema: Any) -> dict[str, _Convert]:
    if len(set(schema.names)) < len(schema.names):
        raise SampleError(f"has two columns of one name, among {', '.join(schema.names)}; rename one")
    features = _member(_member(json.loads((schema.metadata or {}).get(b"huggingface", "{}")), "info"), "features")
    converters = {column.name: _converter(column.type, _member(features, column.name)) for column in schema}
    return {name: convert for name, convert in converters.items() if convert}


def _member(feature: Any, name: str) -> Any:
    return feature.get(name) if isinstance(feature, dict) else None


def _converter(type_: Any, feature: Any) -> _Convert | None:
    """Return what turns a value, which is not null, into what a JSON file would hold. None leaves it as it is."""
    from pyarrow import types

    if getattr(type_, "extension_name", None) == "arrow.json" or _member(feature, "_type") == "Json":
        return _parsed
    if _member(feature, "_type") == "ClassLabel" and types.is_integer(type_):
        names = feature.get("names") or []
        return lambda number: ClassName(names[number]) if 0 <= number < len(names) else None  # -1 is no label.
    inner = feature[0] if isinstance(feature, list) and feature else _member(feature, "feature") or feature
    if types.is_list(type_) or types.is_large_list(type_) or types.is_fixed_size_list(type_):
        each = _converter(type_.value_type, inner)
        return each and (lambda items: [item if item is None else each(item) for item in items])
    if types.is_struct(type_):  # A column gives each of its rows the keys of all the others, as nulls.
        own = {member.name: _converter(member.type, _member(inner, member.name)) or _same for member in type_}
        return lambda value: {key: own[key](item) for key, item in value.items() if item is not None}
    return None


def _same(value: Any) -> Any:
    return value


def _parsed(text: str) -> Any:
    try:
        return parse_json(text, "write the file again")
    except SampleError as error:
        return Unreadable(f"has a cell that is {error}")
