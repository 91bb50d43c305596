"""What `vlmkit export` is asked for, and the folder that it may write, checked at once. Imports no torch."""

import contextlib
import glob
import json
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmkit.base.errors import InputError
from vlmkit.base.files import flush_to_disk, read_json
from vlmkit.base.process import handling
from vlmkit.config.schema import ModelConfig
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import SOURCE_KEYS
from vlmkit.resolve.settle import job_of
from vlmkit.runs.run import Run

RECORD = "vlmkit_export.json"
_RECORD_FORMAT = 1
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Destination:
    """The output folder, which appears whole or not at all."""

    path: Path  # With its links resolved.
    overwrite: bool
    needed: Mapping[Path, str]  # Folders that must stay as they are, each with what it is.

    def check(self) -> None:
        try:
            self._check()
        except OSError as error:
            raise InputError(f"{self.path} cannot be read ({error.strerror}); choose another OUT_DIR") from None

    def _check(self) -> None:
        out = self.path
        for folder, what in self.needed.items():
            if folder.resolve().is_relative_to(out):
                raise InputError(f"an export to {out} would replace {what}, {folder}; choose another OUT_DIR")
        if os.path.ismount(out) or Path.cwd().is_relative_to(out):
            what = "a mount point" if os.path.ismount(out) else "where this command runs"
            raise InputError(f"{out} is {what}, so it cannot be replaced whole; choose a folder inside it")
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file; choose another OUT_DIR")
        if not out.exists() or not any(out.iterdir()):
            return
        if not (out / RECORD).is_file():
            raise InputError(f"{out} exists and is not an export of vlmkit's; choose another OUT_DIR, or empty it")
        recorded = read_json(out / RECORD).get("files")
        if others := [name for name in _files(out) if not isinstance(recorded, list) or name not in recorded]:
            more = f" and {len(others) - 1:,} more" * (len(others) > 1)
            raise InputError(
                f"{out} exists and holds {others[0]}{more}, which no export wrote; "
                "choose another OUT_DIR, or move that away and add --overwrite"
            )
        if not self.overwrite:
            raise InputError(f"{out} exists and holds an earlier export; add --overwrite, or choose another OUT_DIR")

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Path]:
        """A hidden folder beside the output. It goes at the end, or after a kill with the next export to this place."""
        parent, prefix = self.path.parent, f".{self.path.name[:100]}.partial-"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for other in parent.glob(f"{glob.escape(prefix)}*/"):
                with contextlib.suppress(Timeout, OSError), FileLock(other / "lock").acquire(timeout=0):
                    shutil.rmtree(other, ignore_errors=True)
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        except OSError as error:
            raise InputError(f"{parent} cannot be written ({error.strerror}); choose another OUT_DIR") from None
        heeded = tuple(number for number in _ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN)  # nohup.
        try:
            with handling(heeded, signal.default_int_handler), FileLock(folder / "lock"):
                yield folder
        finally:
            with handling(_ENDING_SIGNALS, signal.SIG_IGN):
                shutil.rmtree(folder, ignore_errors=True)

    def commit(self, written: Path, record: dict[str, Any]) -> None:
        """Give a folder in the workspace the output's name."""
        record = {"format": _RECORD_FORMAT} | record | {"files": sorted([*_files(written), RECORD])}
        (written / RECORD).write_text(json.dumps(record, indent=2) + "\n")
        for path in (*written.rglob("*"), written):
            flush_to_disk(path)
        self.check()  # Hours may have passed.
        with handling(_ENDING_SIGNALS, signal.SIG_IGN):
            earlier = self.path.rename(written.with_name("earlier")) if self.path.exists() else None
            try:
                written.rename(self.path)
            except OSError:
                if earlier:
                    earlier.rename(self.path)
                raise
            flush_to_disk(self.path.parent)


def _files(folder: Path) -> list[str]:
    return sorted(str((parent / name).relative_to(folder)) for parent, _, names in folder.walk() for name in names)


@dataclass(frozen=True)
class ExportRequest:
    run_dir: Path
    out: Path
    step: int | str | None = None  # A number, "best", or None for the latest that is sound.
    dtype: str | None = None  # As torch names it. None is the run's.
    adapter: bool = False
    overwrite: bool = False
    shard_bytes: int = 5 * 10**9
    compare_logits: bool = True


def checked(request: ExportRequest) -> tuple[Job, Destination]:
    if not (run := Run.find(request.run_dir)):
        raise InputError(f"{request.run_dir} is not a run folder; give the run.dir of a `vlmkit train`")
    run.step(request.step)
    job = job_of(run.recorded, Task.EVAL)
    if request.adapter and not job.adapters:
        raise InputError(f"--adapter needs a run with peft=lora, and {run.path} trained whole weights; drop --adapter")
    if request.adapter and (feature := job.architecture.beyond_transformers):
        raise InputError(f"peft runs on transformers' model, which has no {feature}; drop --adapter")
    out = request.out.resolve()
    if out.is_relative_to((run.path / "checkpoints").resolve()):
        raise InputError(f"{out} lies among the run's checkpoints; choose another OUT_DIR")
    needed = {run.path: "the run"} | {
        Path(source): f"the run's model.{key}"
        for model in lineage(job.config.model)
        for key in SOURCE_KEYS
        if (source := getattr(model, key)) and Path(source).is_absolute()
    }
    destination = Destination(out, request.overwrite, needed)
    destination.check()
    return job, destination


def lineage(model: ModelConfig, seen: frozenset[str] = frozenset()) -> Iterator[ModelConfig]:
    """Yield these settings, then those of the runs that they start from, as far as those are still there."""
    yield model
    for source in dict.fromkeys(getattr(model, key) for key in SOURCE_KEYS):
        with contextlib.suppress(InputError):
            if source and source not in seen and (run := Run.find(source)):
                yield from lineage(run.recorded.model, seen | {source})
