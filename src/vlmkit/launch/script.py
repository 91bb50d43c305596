"""The shell script that each launched rank runs. NeMo-Run quotes neither arguments nor variables, so it gets this."""

import re
import shlex
from pathlib import Path

from vlmkit.job.job import Job


def rank_script(job: Job, python: str, folders: list[Path], defaults: dict[str, str]) -> str:
    variables = defaults | job.config.launcher.env
    exports = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    command = [python, "-P", "-m", "vlmkit.launch.rank", job.task, *map(str, folders)]
    return "\n".join(["trap '' USR1  # Until Python handles it.", *exports, f"exec {shlex.join(command)}"]) + "\n"


def is_plain(path: Path) -> bool:
    """Whether a shell reads the path as it is, with no quotes."""
    return bool(re.fullmatch(r"[\w@+=./-]+", str(path), re.ASCII))
