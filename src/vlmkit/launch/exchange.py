"""The files through which one launch and its ranks talk, so that no user text passes through a shell."""

import contextlib
import json
import re
import shlex
import time
import uuid
from pathlib import Path
from typing import Any, Self

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.files import read_json
from vlmkit.job.job import Job, Task
from vlmkit.runs.run import Run


class Exchange:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = folder / "config.yaml"
        self.console = folder / "console.txt"  # What the first rank says to the user.
        self.result = folder / "result.json"
        self.failure = folder / "failure.json"  # The first one. The ranks end when they see it.
        self.stop = folder / "stop"  # Asks the ranks to save and stop, as if on the signal that it names.

    @classmethod
    def named(cls, run: Run, name: str) -> Self:
        return cls(run.logs / "launches" / name)

    @classmethod
    def new(cls, job: Job, meeting: str | None = None) -> Self:
        """Processes that start apart find the same one by the name of their `meeting`."""
        return cls.named(job.run, f"{job.task}_{meeting or time.strftime('%Y%m%d-%H%M%S_') + uuid.uuid4().hex[:4]}")

    def logs(self, job: Job) -> Path:
        return job.run.logs if job.task == Task.TRAIN else self.folder

    def open(self) -> None:
        """Make the folder, or clear what an earlier launch under its name left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in (self.result, self.failure, self.stop):
            path.unlink(missing_ok=True)
        self.console.write_text("")

    def report(self, error: RunError) -> bool:
        """Return whether this is the first failure. Later ones only follow from it."""
        try:
            with self.failure.open("x") as stream:
                stream.write(json.dumps({"status": error.exit_status, "message": str(error)}))
        except FileExistsError:
            return False
        except OSError:  # A full disk; the caller prints the error too.
            pass
        return True

    def read_failure(self) -> RunError | None:
        with contextlib.suppress(InputError):
            failure = read_json(self.failure)
            return (InputError if failure["status"] == InputError.exit_status else RunError)(failure["message"])
        return None

    def read_result(self) -> dict[str, Any] | None:
        return read_json(self.result) if self.result.exists() else None


def rank_script(job: Job, python: str, folders: list[Path], defaults: dict[str, str]) -> str:
    """What each launched rank runs. NeMo-Run quotes neither arguments nor variables, so it gets a script."""
    variables = defaults | job.config.launcher.env
    exports = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    command = [python, "-P", "-m", "vlmkit.launch.rank", job.task, *map(str, folders)]
    return "\n".join(["trap '' USR1  # Until Python handles it.", *exports, f"exec {shlex.join(command)}"]) + "\n"


def is_plain(path: Path) -> bool:
    """Whether a shell reads the path as it is, with no quotes."""
    return bool(re.fullmatch(r"[\w@+=./-]+", str(path), re.ASCII))
