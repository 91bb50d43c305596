"""The answers of an evaluation that has not ended, from which the same command goes on, and the file of predictions."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.base.files import write_whole
from vlmkit.data.cache import cache_root
from vlmkit.inference.answers import Reply
from vlmkit.scoring.panel import Answered

_FORMAT = 1


class Journal:
    """Only the first rank has one."""

    def __init__(self, identity: Any, predictions: str | None, say: Callable[[str], None]) -> None:
        """`identity` is all that the answers depend on, as JSON."""
        digest = hashlib.sha256(json.dumps([_FORMAT, identity]).encode()).hexdigest()[:24]
        self._path: Path | None = cache_root() / f"answers-{digest}.jsonl"
        self._predictions, self._say, self._has_written = predictions and Path(predictions), say, False
        if self._predictions:
            try:
                self._predictions.parent.mkdir(parents=True, exist_ok=True)
                self._predictions.touch()
            except OSError as error:
                raise InputError(f"--predictions {predictions} cannot be written ({error.strerror})") from None

    def earlier(self) -> dict[int, Reply]:
        replies = {}
        for line in self._path.read_bytes().splitlines() if self._path and self._path.is_file() else []:
            with contextlib.suppress(ValueError, TypeError):  # A crash can leave one cut.
                number, text, cut = json.loads(line)
                replies[int(number)] = str(text), bool(cut)
        if replies:
            self._say(f"Going on from {len(replies):,} answers that the same evaluation gave before.")
        return replies

    def note(self, replies: Mapping[int, Reply]) -> None:
        if not (self._path and replies):
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as stream:
                stream.writelines(f"\n{json.dumps([number, *reply])}" for number, reply in replies.items())
        except OSError as error:
            self._say(f"Warning: {self._path} cannot be written ({error.strerror}), so a stop would lose the answers.")
            self._path = None

    def predict(self, answers: Iterable[Answered]) -> None:
        """An earlier file stays until there is something to put in its place."""
        if self._predictions and (lines := _lines(answers)):
            with self._predictions.open("a" if self._has_written else "w") as stream:
                stream.write(lines)
            self._has_written = True

    def finish(self, answers: Iterable[Answered], is_needed_again: bool) -> None:
        if self._predictions:
            write_whole(self._predictions.resolve(), _lines(answers))
        if self._path and not is_needed_again:
            self._path.unlink(missing_ok=True)


def _lines(answers: Iterable[Answered]) -> str:
    return "".join(json.dumps(each.texts() | each.scores) + "\n" for each in answers)
