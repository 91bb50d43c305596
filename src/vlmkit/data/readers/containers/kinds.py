"""Tell which container a file is, and read it with that one's reader."""

import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from vlmkit.data.conversation import Problem
from vlmkit.data.paths import data_suffix
from vlmkit.data.readers.containers.arrow import read_arrow, read_parquet
from vlmkit.data.readers.containers.coco import is_coco, read_coco
from vlmkit.data.readers.containers.excel import read_excel
from vlmkit.data.readers.containers.json_files import read_array, read_lines, spans_lines
from vlmkit.data.readers.containers.streams import UnpackingError, codec_of, open_bytes, open_text, try_unpacking
from vlmkit.data.readers.containers.tables import read_csv
from vlmkit.data.readers.containers.tars import read_tar
from vlmkit.data.readers.record import BrokenFile, Record, TableHints

Reader = Callable[[Path, TableHints], Iterator[Record | Problem]]

_READERS: dict[str, Reader] = {
    "JSONL": read_lines,
    "JSON array": read_array,
    "COCO": read_coco,
    "CSV": read_csv,
    "Excel": read_excel,
    "Parquet": read_parquet,
    "Arrow": read_arrow,
    "WebDataset": read_tar,
}
_BINARY = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow", b"PK\x03\x04": "Excel"}
_OTHER_FILES = {
    (b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!\x1a"): "is compressed, and not with gzip or zstd; unpack it",
    (b"\xff\xd8\xff", b"\x89PNG"): "is an image; give its folder, or the file of samples that names it",
    (b"version https://git-lfs",): "is only a Git LFS pointer; run `git lfs pull`",
    (b"\xd0\xcf\x11\xe0",): "is an old .xls workbook, or has a password; save it as .xlsx or CSV, with none",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "is a pickle, which could run code; save it as Parquet",
}
_FAULTS = (OSError, UnicodeError, UnpackingError, zipfile.BadZipFile)


def read_file(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    line = 0
    try:
        try_unpacking(path)
        container = container_of(path)
        for record in [container] if isinstance(container, BrokenFile) else _READERS[container](path, hints):
            line = record.line
            yield record
    except _FAULTS as error:
        yield _unreadable(path, line + 1, error)


def container_of(path: Path) -> str | BrokenFile:
    """By content, since a .json file holds lines as often as an array."""
    try:
        with open_bytes(path) as stream:
            head = stream.read(512)
        if head[257:262] == b"ustar":
            return "WebDataset"
        if reasons := [reason for starts, reason in _OTHER_FILES.items() if head.startswith(starts)]:
            return BrokenFile(str(path), 1, reasons[0])
        if not (kind := next((kind for start, kind in _BINARY.items() if head.startswith(start)), None)):
            return _text_container(path)
        if codec_of(path) or (kind == "Excel" and not _is_workbook(path)):
            return BrokenFile(str(path), 1, "is compressed; unpack it, or if it is a spreadsheet, save it as .xlsx")
        return kind
    except _FAULTS as error:
        return _unreadable(path, 1, error)


def _is_workbook(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.startswith("xl/") for name in archive.namelist())


def _text_container(path: Path) -> str:
    """The name decides only between a table and JSON whose first line is damaged."""
    with open_text(path) as stream:
        top = stream.read(2**12)
    suffix = data_suffix(path.name)
    if suffix in ("csv", "tsv"):
        is_json = bool(re.match(r'[\s\[]*\{\s*"', top))
    else:
        is_json = "json" in suffix or bool(re.search(r"^\s*[\[{]", top, re.MULTILINE)) or not top.strip()
    if not is_json:
        return "CSV"
    return "COCO" if is_coco(path) else "JSON array" if spans_lines(path) else "JSONL"


def _unreadable(path: Path, line: int, error: Exception) -> BrokenFile:
    if isinstance(error, UnpackingError):
        return BrokenFile(str(path), line, str(error))
    advice = "save it as UTF-8" if isinstance(error, UnicodeError) else "check the file and its permissions"
    return BrokenFile(str(path), line, f"cannot be read ({error}); {advice}")
