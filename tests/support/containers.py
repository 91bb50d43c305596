"""Write rows into each container, with the library that people use for it."""

import csv
import gzip
import io
import json
import tarfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet

from tests.support.samples import write_jsonl


def cells(rows):
    """A header and its rows. A list or an object is kept as JSON."""
    names = list(dict.fromkeys(name for row in rows for name in row))

    def cell(value):
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    return [names, *([cell(row.get(name, "")) for name in names] for row in rows)]


def write_csv(path, rows, delimiter=",", encoding="utf-8"):
    with Path(path).open("w", newline="", encoding=encoding) as stream:
        csv.writer(stream, delimiter=delimiter).writerows(cells(rows))
    return path


def write_excel(path, **sheets):
    """Each sheet is its rows of cells."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def arrow_table(rows, features=None):
    names = dict.fromkeys(name for row in rows for name in row)
    table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
    return table.replace_schema_metadata(features and {"huggingface": json.dumps({"info": {"features": features}})})


def write_parquet(path, rows, features=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(arrow_table(rows, features), path, row_group_size=5)
    return path


def write_arrow(path, rows, new=pyarrow.ipc.new_stream):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table = arrow_table(rows)
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    return path


def save_to_disk(folder, rows):
    """As `datasets` leaves one, after a `map`."""
    write_arrow(f"{folder}/data-00000-of-00002.arrow", rows[: len(rows) // 2 or 1])
    if rows[1:]:
        write_arrow(f"{folder}/data-00001-of-00002.arrow", rows[len(rows) // 2 :])
    write_arrow(f"{folder}/cache-0f3a.arrow", rows)
    for name in ("state.json", "dataset_info.json"):
        Path(folder, name).write_text("{}")
    return folder


def gzipped(path):
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    return f"{path}.gz"


def zstd(path):
    with pyarrow.CompressedOutputStream(f"{path}.zst", "zstd") as stream:
        stream.write(Path(path).read_bytes())
    return f"{path}.zst"


def write_tar(path, files):
    """`files` are names and contents. What is not bytes becomes JSON."""
    with tarfile.open(path, "w") as tar:
        for name, content in files:
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def _webdataset(rows):
    files = []
    for number, row in enumerate(rows):
        files += [(f"{number:04}.{place}.png", Path(name).read_bytes()) for place, name in enumerate(row["images"])]
        files.append((f"{number:04}.json", {"messages": row["messages"]}))
    return write_tar("chats.tar", files)


def _embedded(rows):
    return [
        row | {"images": [{"bytes": Path(name).read_bytes(), "path": None} for name in row["images"]]} for row in rows
    ]


def _absolute(rows):
    return [row | {"images": [str(Path(name).absolute()) for name in row["images"]]} for row in rows]


def _in_files(rows):
    Path("several").mkdir()
    for start in range(0, len(rows), 5):
        write_jsonl(Path(f"several/part-{start // 5:03}.jsonl"), _absolute(rows[start : start + 5]))
    return "several"


def _with_metadata(rows):
    Path("photos").mkdir()
    for name in {name for row in rows for name in row["images"]}:
        Path("photos", name).write_bytes(Path(name).read_bytes())
    write_csv("photos/metadata.csv", rows)
    return "photos"


# Each writes chats, whose images lie in the working folder, and returns what to give as data.train.
CONTAINERS = {
    "CSV": lambda rows: write_csv("chats.csv", rows),
    "semicolons": lambda rows: write_csv("chats.csv", rows, ";", "utf-8-sig"),
    "UTF-16 export": lambda rows: write_csv("chats.txt", rows, "\t", "utf-16"),
    "TSV, gzip": lambda rows: gzipped(write_csv("chats.tsv", rows, "\t")),
    "Excel": lambda rows: write_excel("chats.xlsx", Chats=cells(rows)),
    "JSONL, gzip": lambda rows: gzipped(write_jsonl(Path("chats.jsonl"), rows)),
    "JSONL, zstd": lambda rows: zstd(write_jsonl(Path("chats.jsonl"), rows)),
    "Parquet": lambda rows: write_parquet("chats.parquet", _embedded(rows)),
    "Arrow stream": lambda rows: write_arrow("chats.arrow", _embedded(rows)),
    "Arrow file": lambda rows: write_arrow("chats.feather", rows, pyarrow.ipc.new_file),
    "save_to_disk": lambda rows: save_to_disk("saved", _embedded(rows)),
    "WebDataset": _webdataset,
    "WebDataset, gzip": lambda rows: gzipped(_webdataset(rows)),
    "folder of files": _in_files,
    "pattern": lambda rows: _in_files(rows) + "/**/*.jsonl",
    "metadata.csv": _with_metadata,
}
