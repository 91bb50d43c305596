"""Whether a model got better, and where it is still wrong."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vlmkit.report.content import ReportContent
from vlmkit.scoring.boxes import LabelledBox, boxes_in
from vlmkit.scoring.choices import options_in, picked
from vlmkit.scoring.fields import f1, fields_in, is_right
from vlmkit.scoring.sheet import SHOWN, Entry, Sheet
from vlmkit.scoring.statistics import Change
from vlmkit.scoring.texts import normalized

_MOST_CLASSES, _LONGEST_CLASS = 20, 40
_PAIRED_SHARE = 0.9


@dataclass(frozen=True)
class Card:
    """One sample, as the page shows it."""

    now: Entry
    then: Entry | None
    figure: str

    @property
    def texts(self) -> dict[str, Any]:
        """Without answers, a sheet has the texts only of the samples that it expected to be shown."""
        earlier = self.then.texts if self.then else {}
        return {name: earlier.get(name, "") for name in ("source", "prompt", "expected")} | self.now.texts

    @property
    def images(self) -> list[str]:
        return self.now.images or (self.then.images if self.then else [])

    def fields(self) -> list[tuple[str, str, str, bool]]:
        """Return each one's path, its expected and its given values, and whether it is right."""
        given = fields_in(self.texts.get("answer", "")) if self.now.scores.get("json_fields_parsed") else None
        accepted = [each for text in self._references if (each := fields_in(text)) is not None]
        if given is None or not accepted:
            return []
        wanted = max(accepted, key=lambda each: f1(given, each))
        return [
            (path, ", ".join(wanted.get(path, ())), ", ".join(given.get(path, ())), is_right(path, given, wanted))
            for path in wanted | given
        ]

    def boxes(self) -> list[tuple[str, LabelledBox]]:
        """In thousandths of the last image."""
        if "box_iou" not in self.now.scores and "bbox_2d" not in self.texts["expected"]:
            return []
        wanted, given = (boxes_in(self.texts.get(name, "")) or [] for name in ("expected", "answer"))
        scale = 1000 if all(max(box.right, box.bottom) <= 1 for box in wanted or given) else 1
        return [
            (kind, LabelledBox(box.left * scale, box.top * scale, box.right * scale, box.bottom * scale, box.label))
            for kind, own in (("wanted", wanted), ("given", given))
            for box in own
        ]

    @property
    def _references(self) -> list[str]:
        return self.texts.get("references") or [self.texts["expected"]]


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: Counter[tuple[str, str | None]]  # By what was expected and what was answered. None is no class.


@dataclass(frozen=True)
class Verdict:
    title: str
    before: Sheet | None
    after: Sheet

    @cached_property
    def changes(self) -> dict[str, Change]:
        return self.after.changes_from(self.before) if self.before else {}

    @cached_property
    def worst(self) -> list[str]:
        return self.after.worst()

    @cached_property
    def worse(self) -> list[str]:
        return self.after.worse_than(self.before) if self.before else []

    @property
    def cut(self) -> int:
        return sum(bool(entry.texts.get("cut")) for entry in self.after.entries.values())

    @property
    def failures(self) -> dict[str, list[Entry]]:
        """The samples on which each of the user's scorers failed."""
        found: dict[str, list[Entry]] = {}
        for entry in self.after.entries.values():
            for name in entry.texts.get("errors", ()):
                found.setdefault(name, []).append(entry)
        return found

    def cards(self, keys: list[str], figure: str) -> list[Card]:
        earlier = self.before.entries if self.before else {}
        return [Card(self.after.entries[key], earlier.get(key), figure) for key in keys[:SHOWN]]

    def confusion(self) -> Confusion | None:
        """Return None unless the expected answers are a few short ones that recur."""
        counts, names = Counter[tuple[str, str | None]](), dict[str | None, str]()
        entries = [entry for entry in self.after.entries.values() if "answer" in entry.texts]
        classes = {entry.texts.get("expected", "").strip().lower() for entry in entries}
        stay_apart = len(set(map(normalized, classes))) == len(classes)  # "C++" and "C#" would not.
        for entry in entries:
            texts = [entry.texts.get(name, "").strip() for name in ("expected", "answer")]
            wanted, given = (
                normalized(text) if stay_apart and not (text[:1] in "-+" or text[-1:].isdigit()) else text.lower()
                for text in texts
            )
            if "choice" in entry.scores:
                wanted, given = (picked(text, options_in(entry.texts.get("prompt", ""))) or "" for text in texts)
            names.setdefault(wanted, wanted if "choice" in entry.scores else texts[0])
            counts[wanted, None if entry.texts.get("cut") else given] += 1
        if (
            not 2 <= len(names) <= min(_MOST_CLASSES, counts.total() / 2)
            or max(map(len, names.values())) > _LONGEST_CLASS
        ):
            return None
        named = Counter((names[wanted], names.get(given)) for wanted, given in counts.elements())
        return Confusion(sorted(names.values(), key=lambda name: (name.isdigit() and len(name), name)), named)


def verdicts(content: ReportContent) -> list[Verdict]:
    """The first is that of `vlmkit eval`, unless the run has been validated since."""
    starts = [sheets[0] for sheets in content.sheets.values() if not sheets[0].step]
    found = []
    for kind, sheets in content.sheets.items():
        after = sheets[-1]
        alike = [start for start in starts if after.step and _covers(start, after)]
        before = max(alike, key=lambda start: _in_common(start, after), default=None)
        found.append(Verdict("vlmkit eval" if kind == "eval" else "Validation", before, after))
    paired = [verdict.before for verdict in found if verdict.changes]
    found = [verdict for verdict in found if not any(verdict.after is start for start in paired)]
    return sorted(found, key=lambda verdict: not verdict.after.step)


def _covers(start: Sheet, after: Sheet) -> bool:
    """A figure of the few samples that two files share would pass for that of the whole file."""
    return len(start.entries.keys() & after.entries.keys()) >= _PAIRED_SHARE * len(after.entries)


def _in_common(one: Sheet, other: Sheet) -> int:
    return len(one.entries.keys() & other.entries.keys()) * len({*one.figures} & {*other.figures})
