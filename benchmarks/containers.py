"""CPU time and peak memory to read a container's rows into samples, as the file grows.

python benchmarks/containers.py [FEW_ROWS MANY_ROWS]
"""

import csv
import gzip
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.csv

from vlmkit.config.schema import DataConfig
from vlmkit.data.corpus import split_sources
from vlmkit.data.readers.formats import parse

_COLUMNS = ("image", "question", "answer")


def rows(count: int) -> Iterator[tuple[str, str, str]]:
    for number in range(count):
        yield f"photos/{number}.jpg", f"What does sign {number} say, in full?", f"Platform {number * 7919 % 10007}."


def write_files(folder: Path, count: int) -> dict[str, Path]:
    """The Arrow file is one batch, which is the hardest to stream."""
    files = {"CSV": folder / "rows.csv", "Arrow": folder / "rows.arrow", "JSONL, gzip": folder / "rows.jsonl.gz"}
    with files["CSV"].open("w", newline="") as stream:
        csv.writer(stream).writerows([_COLUMNS, *rows(count)])
    table = pyarrow.csv.read_csv(files["CSV"]).combine_chunks()
    with pyarrow.ipc.new_stream(str(files["Arrow"]), table.schema) as writer:
        writer.write_table(table)
    with gzip.open(files["JSONL, gzip"], "wt", compresslevel=1) as stream:
        stream.writelines(json.dumps(dict(zip(_COLUMNS, row, strict=True))) + "\n" for row in rows(count))
    return files


def read(path: Path) -> tuple[int, float, float]:
    """Return the samples, the CPU seconds and the peak MiB. Media are not opened."""
    data, began = DataConfig(train=str(path)), time.process_time()
    (source,) = split_sources(data, "train")
    samples = sum(parse(record, str(path.parent), data) is not None for record in source.records())
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return samples, time.process_time() - began, int(peak.split()[1]) / 1024


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
        return fresh.submit(function, *arguments).result()


def main(sizes: list[int]) -> None:
    results: dict[str, list[tuple[int, float, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for count in sizes:
            for name, path in apart(write_files, Path(folder), count).items():
                results.setdefault(name, []).append(apart(read, path))
    print("| Container | Rows | CPU s | Times as long | Peak MiB | Times as much |\n" + "|---" * 6 + "|")
    for name, ((few, short, low), (many, long, high)) in results.items():
        times = f"{short:.1f} to {long:.1f} | {long / short:.1f}"
        print(f"| {name} | {few:,} to {many:,} | {times} | {low:.0f} to {high:.0f} | {high / low:.2f} |")


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [100_000, 1_000_000])
