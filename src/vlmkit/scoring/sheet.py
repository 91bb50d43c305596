"""Each sample's scores in one validation or evaluation. docs/runs.md describes the file."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from vlmkit.base.errors import InputError
from vlmkit.base.files import read_versioned, write_whole
from vlmkit.scoring.names import is_share
from vlmkit.scoring.statistics import Change, Estimate, change, estimate

SHEET_FORMAT = 1
SHOWN = 12  # Of the worst samples, and of those that got worse.
_MOST_FIELDS = 50


class Mark(NamedTuple):
    """What a built-in objective has found for a sample."""

    number: int
    figures: dict[str, float]
    tokens: int = 1  # By which its loss is weighted.


def mean_figures(marks: Sequence[Mark]) -> dict[str, float]:
    """Each over the samples that have it. The engine has the loss."""
    names = dict.fromkeys(name for mark in marks for name in mark.figures if name != "loss")
    return {name: statistics.fmean(each.figures[name] for each in marks if name in each.figures) for name in names}


@dataclass
class Entry:
    scores: dict[str, float | None] = field(default_factory=dict)
    tokens: int = 1  # The supervised ones, by which its loss is weighted.
    texts: dict[str, Any] = field(default_factory=dict)  # As a line of predictions has them.
    images: list[str] = field(default_factory=list)  # Data URLs, for the samples that a report shows.


@dataclass
class Sheet:
    step: int
    data: str  # Where the samples are from.
    headline: str
    lower_is_better: list[str]
    entries: dict[str, Entry]  # By a key of the sample's content.

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_versioned(path, SHEET_FORMAT)
        try:
            entries = {key: Entry(**entry) for key, entry in stored["entries"].items()}
            for entry in entries.values():
                entry.scores = {name: None if each is None else float(each) for name, each in entry.scores.items()}
                entry.tokens, entry.texts = max(1, int(entry.tokens)), dict(entry.texts)
            names = list(stored["lower_is_better"])
            return cls(int(stored["step"]), str(stored["data"]), str(stored["headline"]), names, entries)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise InputError(f"{path} is not in the form that vlmkit writes; delete it") from None

    def write(self, path: Path) -> None:
        facts = {name: getattr(self, name) for name in ("step", "data", "headline", "lower_is_better")}
        entries = {key: {name: each for name, each in vars(own).items() if each} for key, own in self.entries.items()}
        path.parent.mkdir(exist_ok=True)
        write_whole(path, json.dumps({"format": SHEET_FORMAT, **facts, "entries": entries}))

    @cached_property
    def figures(self) -> list[str]:
        """Those that some sample has, with the headline first. Of a scorer's fields, only the commonest."""
        scores = (pair for entry in self.entries.values() for pair in entry.scores.items())
        counts = Counter(name for name, value in scores if value is not None)
        rare = set([name for name, _ in counts.most_common() if "." in name][_MOST_FIELDS:])
        names = (name for name in counts if name not in rare)
        return sorted(names, key=lambda name: (name != self.headline, name == "loss"))

    def values(self, name: str) -> dict[str, float]:
        return {key: value for key, entry in self.entries.items() if (value := entry.scores.get(name)) is not None}

    def estimate(self, name: str) -> Estimate:
        values = self.values(name)
        return estimate(list(values.values()), self._weights(name, list(values)))

    def changes_from(self, before: "Sheet") -> dict[str, Change]:
        """Each figure that both have, on the samples that both have."""
        changes = {}
        for name in self.figures:
            then, now = before.values(name), self.values(name)
            if keys := [key for key in now if key in then and math.isfinite(now[key] - then[key])]:
                pairs = [then[key] for key in keys], [now[key] for key in keys]
                changes[name] = change(*pairs, self._weights(name, keys), name in self.lower_is_better)
        return changes

    def worst(self) -> list[str]:
        """The keys of the samples that are worst by the first figure. One that is wholly right is not among them."""
        if not self.figures:
            return []
        name = self.figures[0]
        values, sign = self.values(name), self._sign(name)
        perfect = None if not is_share(name) else 0 if sign < 0 else 1
        keys = (key for key in values if values[key] != perfect)
        return sorted(keys, key=lambda key: (sign * values[key], -(self.entries[key].scores.get("loss") or 0)))

    def worse_than(self, before: "Sheet") -> list[str]:
        """The keys of the samples that lost by the first figure that both have, from the one that lost most."""
        name = next((name for name in self.figures if name in before.figures), "")
        then, now = before.values(name), self.values(name)
        gains = {key: self._sign(name) * (now[key] - then[key]) for key in now if key in then}
        return sorted((key for key in gains if gains[key] < 0), key=gains.__getitem__)

    def _sign(self, name: str) -> int:
        return -1 if name in self.lower_is_better else 1

    def _weights(self, name: str, keys: list[str]) -> list[int]:
        return [self.entries[key].tokens if name == "loss" else 1 for key in keys]
