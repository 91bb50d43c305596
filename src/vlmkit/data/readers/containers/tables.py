"""Read CSV and TSV, and find the header of any table that a person has laid out."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from vlmkit.base.text import counted
from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.paths import (
    MAX_CELL_CHARACTERS,
    MAX_ROW_CHARACTERS,
    MAX_ROW_SEPARATORS,
    MEDIA_SUFFIXES,
    data_suffix,
    suffix_of,
)
from vlmkit.data.readers.containers.streams import check_decoded, open_text
from vlmkit.data.readers.record import (
    Blank,
    BrokenFile,
    RawSample,
    ReadRecord,
    Record,
    TableHints,
    plain_key,
    quoted,
)

Cells = list[Any]  # Texts, and any that are Unreadable.

TOP_ROWS = 50  # Among which the header is looked for.
_TOP_CHARACTERS = 2**16
_SEPARATORS = ",;\t|"
_QUOTING = 'put the cell in quotes, and write each quote inside it twice, as ""'
_GUARDED = re.compile('="([^"]*)"')  # How an export keeps Excel from making 7 of 007.


def tidied(cell: str) -> str:
    """Spaces around a cell are not seen in a spreadsheet. Those of several lines may be an indent."""
    return cell if "\n" in cell and not cell.isspace() else cell.strip()


def names_media(cells: Cells) -> bool:
    return any(isinstance(cell, str) and suffix_of(cell) in MEDIA_SUFFIXES for cell in cells)


def find_header(top: Sequence[Cells], hints: TableHints) -> tuple[int, int]:
    """Return the header's place among rows that are not empty, and how many of its names are known.

    It is the first of the rows with the most known names, or else of those that reach furthest to the right. A row
    that names a media file is data, so the header lies above it.
    """
    above = list(itertools.takewhile(lambda cells: not names_media(cells), top)) or top[:1]
    scores = [(len(hints.columns.intersection(map(plain_key, cells))), _width(cells)) for cells in above]
    place = scores.index(max(scores))
    return place, scores[place][0]


def _width(cells: Cells) -> int:
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1]), 0)


def table_records(
    file: str,
    rows: Iterable[tuple[int, Cells] | Problem],
    hints: TableHints,
    notes: tuple[str, ...] = (),
    is_grid: bool = False,
) -> Iterator[Record | Problem]:
    """`rows` have their line numbers. A header that comes again, where files were joined, is no sample.

    In a grid, a cell cannot slip into another column, so rows may have any length.
    """
    filled = (row for row in rows if isinstance(row, Problem) or any(row[1]))
    top = list(itertools.islice(filled, TOP_ROWS))
    readable = [row for row in top if not isinstance(row, Problem)]
    if not readable:
        yield from (row for row in top if isinstance(row, Problem))
        return
    place, _ = find_header([cells for _, cells in readable], hints)
    header_line, header = readable[place]
    width = _width(header)
    names = [str(name) if name else f"column {number}" for number, name in enumerate(header[:width], 1)]
    if fault := _header_fault(header, names):
        yield BrokenFile(file, header_line, fault)
        return
    if place:
        notes += (f"lie under a header on line {header_line}; what is above it is not read",)
    below = (pair for _, cells in readable[place + 1 :] for pair in zip(names, cells, strict=False))
    media = tuple(dict.fromkeys(name for name, cell in below if names_media([cell])))
    for row in itertools.chain(top, filled):
        if isinstance(row, Problem):
            yield row
        elif row[0] > header_line and row[1][: _width(row[1])] != header[:width]:
            line, cells = row
            if not is_grid and (len(cells) < width or any(cells[len(header) :])):
                counts = f"{quoted(cells)} is {counted(len(cells), 'cell')}, and the header has {width}"
                yield Problem(file, line, f"{counts}; make them agree, or if a cell holds a separator, {_QUOTING}")
                continue
            size = sum(len(cell) for cell in cells if isinstance(cell, str))
            names += [f"column {number + 1}" for number in range(len(names), _width(cells))]
            fields = {name: cell or Blank() for name, cell in itertools.zip_longest(names, cells[: len(names)])}
            yield ReadRecord(file, line, 0, size, RawSample(fields, notes=notes, media_columns=media))


def _header_fault(header: Cells, names: list[str]) -> str | None:
    if names_media(header):
        return f"starts with the data {quoted(header)}; add a first row that names the columns, such as image,caption"
    name, count = Counter(map(plain_key, names)).most_common(1)[0]
    if count > 1:
        return f"has two columns named {quoted(name)}; rename one"
    return None


def read_csv(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    with open_text(path) as stream:
        separator = _separator(stream.read(_TOP_CHARACTERS), "\t" if data_suffix(path.name) == "tsv" else ",", hints)
    with open_text(path) as stream:
        yield from table_records(str(path), _rows(str(path), stream, separator), hints)


def _separator(top: str, usual: str, hints: TableHints) -> str:
    """The one that gives the best header. `csv.Sniffer` is misled by a title, and by commas in sentences."""

    def merit(separator: str) -> tuple[Any, ...]:
        read = (row[1] for row in _rows("", io.StringIO(top), separator) if not isinstance(row, Problem))
        rows = list(itertools.islice(filter(any, read), TOP_ROWS)) or [[""]]
        place, known = find_header(rows, hints)
        width = len(rows[place])
        return known, width > 1, sum(len(cells) == width for cells in rows[place:]), width, separator == usual

    return max(_SEPARATORS, key=merit)


def _rows(file: str, stream: TextIO, separator: str) -> Iterator[tuple[int, Cells] | Problem]:
    characters = separators = 0  # Of the row so far.

    def lines() -> Iterator[str]:
        nonlocal characters, separators
        while line := stream.readline(MAX_ROW_CHARACTERS - characters + 1):
            characters, separators = characters + len(line), separators + line.count(separator)
            if characters > MAX_ROW_CHARACTERS or separators > MAX_ROW_SEPARATORS:
                limits = f"{MAX_ROW_CHARACTERS:,} characters, or {MAX_ROW_SEPARATORS:,} separators"
                raise SampleError(f"has a row longer than the limit of {limits}")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line, characters, separators = reader.line_num + 1, 0, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, SampleError) as error:
            if "expected after" in str(error) and reader.line_num == line:
                yield Problem(file, line, f"has text after a cell's closing quote; {_QUOTING}")
                continue
            yield BrokenFile(file, line, f"{_explained(error)}. Nothing after this can be read")
            return
        try:
            check_decoded("".join(cells))
        except SampleError as error:
            yield BrokenFile(file, line, str(error))
            return
        yield line, [guarded[1] if (guarded := _GUARDED.fullmatch(cell)) else tidied(cell) for cell in cells]


def _explained(error: Exception) -> str:
    if isinstance(error, SampleError):
        return f"{error}; keep large media in files of their own"
    if "field limit" in str(error):
        return f"has a cell longer than the limit of {MAX_CELL_CHARACTERS:,} characters, or a quote that never closes"
    return f"opens a quote that does not close with its cell; {_QUOTING}"
