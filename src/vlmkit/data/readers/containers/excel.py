"""Read a sheet of an Excel workbook, with each cell as the text that was typed into it."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from vlmkit.base.errors import alternatives, one_line
from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.readers.containers.streams import UnpackingError, check_unpacked_size
from vlmkit.data.readers.containers.tables import TOP_ROWS, Cells, find_header, names_media, table_records, tidied
from vlmkit.data.readers.record import BrokenFile, Record, TableHints, Unreadable

_LAST_ROW = 1_048_576  # Excel's own limit.
_DIGITS_KEPT = 15  # By Excel, of any number.


def read_excel(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    try:
        yield from _records(path, hints)
    except SampleError as error:
        yield BrokenFile(str(path), 1, str(error))
    except UnpackingError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile and of its XML parser, and has its own.
        yield BrokenFile(str(path), 1, f"cannot be read as a workbook ({one_line(error)}); save it again as .xlsx")


def _records(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:  # It unpacks no more of a member than is declared here.
        check_unpacked_size(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        has_pictures = any(name.startswith("xl/media/") for name in archive.namelist())
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it would not write back.
            values, formulas = (
                openpyxl.load_workbook(stack.enter_context(path.open("rb")), read_only=True, data_only=only)
                for only in (True, False)
            )
        tops = {
            sheet.title: list(itertools.islice(filter(any, _rows(sheet, formulas[sheet.title])), TOP_ROWS))
            for sheet in values.worksheets
            if sheet.sheet_state == "visible" or sheet.title == hints.sheet
        }
        if not (title := _chosen_sheet({title: top for title, top in tops.items() if top}, hints)):
            return
        if has_pictures and not any(map(names_media, tops[title])):
            raise SampleError("holds pictures, which are not read; save them as files, and name them in a column")
        others = [name for name in values.sheetnames if name != title and tops.get(name) != []]
        notes = [f"are on the sheet {title}; sheets not read: {', '.join(others)}"] if others else []
        notes += ["are in a workbook whose own pictures are not read"] if has_pictures else []
        rows = enumerate(_rows(values[title], formulas[title]), 1)
        yield from table_records(str(path), rows, hints, tuple(notes), is_grid=True)


def _chosen_sheet(tops: dict[str, list[Cells]], hints: TableHints) -> str | None:
    """The one that is named, or else the only one that looks like samples."""
    if hints.sheet in tops or not tops:
        return hints.sheet if tops else None
    likely = [title for title, top in tops.items() if find_header(top, hints)[1] or any(map(names_media, top))]
    if hints.sheet or len(likely or tops) > 1:
        fault = f"no sheet {hints.sheet} with rows" if hints.sheet else "several sheets"
        raise SampleError(f"has {fault}; set data.subset to {alternatives(tops)}")
    return next(iter(likely or tops))


def _rows(values: Any, formulas: Any) -> Iterator[Cells]:
    """Only the second view of a sheet tells an empty cell from a formula that was never worked out."""
    values.reset_dimensions()  # Some programs state them wrongly, and rows would be cut off.
    formulas.reset_dimensions()
    for number, (own, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        if number > _LAST_ROW:
            raise SampleError(f"has more than the limit of {_LAST_ROW:,} rows; save it as CSV")
        yield [_text(cell, source.data_type == "f") for cell, source in zip(own, written, strict=True)]


def _text(cell: Any, is_formula: bool) -> str | Unreadable:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None and is_formula and cell.data_type == "n":
        return Unreadable(f"the formula in {cell.coordinate} has no saved value; open the workbook and save it")
    if cell.data_type == "e":
        return Unreadable(f"the cell {cell.coordinate} holds the error {value}; mend it")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _spelt(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else tidied(unescape(str(value)).replace("\r\n", "\n"))


def _spelt(value: float, number_format: str) -> str:
    """With the zeros and the percent sign of its format. No digit is rounded away."""
    pattern = re.sub(r'"[^"]*"|\[[^\]]*\]|[\\_*].', "", number_format).partition(";")[0]
    number = abs(Decimal(f"{value:.{_DIGITS_KEPT}g}")) * (100 if "%" in pattern else 1)
    whole, _, fraction = f"{number.normalize():f}".partition(".")
    before, _, after = ("" if "E" in pattern.upper() else pattern).partition(".")
    digits = f"{whole.zfill(before.count('0'))}.{fraction.ljust(after.count('0'), '0')}".removesuffix(".")
    return f"{'-' if value < 0 else ''}{digits}{'%' if '%' in pattern else ''}"
