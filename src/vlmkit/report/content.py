"""What a report shows, read from a run that may still be writing. A file that is unfit becomes a warning."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vlmkit.base.errors import InputError
from vlmkit.base.files import read_json, read_versioned
from vlmkit.runs.run import GROUPS_FORMAT, SHEET_KINDS, Run
from vlmkit.scoring.sheet import Sheet

Point = tuple[int, float | None]  # A step and its value, which is None where it was not finite.

_LARGEST = 1e100  # Past any fp32 value, and far from overflowing when a chart adds many.
_IMAGE = re.compile(r"data:image/(jpeg|png|webp);base64,[A-Za-z0-9+/]*=*")
# People pass reports on, and launcher.env or a logger's settings can hold a key.
_SECRET = re.compile(r"(token|secret|password|credentials?|(api|access|secret)[-_]?key)$", re.I)
_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


@dataclass
class ReportContent:
    run: Run
    series: dict[str, list[Point]] = field(default_factory=dict)  # By the metric's name, in the order of steps.
    total_steps: int | None = None
    config: str | None = None
    answers: dict[str, Any] | None = None  # As samples.json has them, with images as data URLs.
    groups: dict[str, Any] | None = None  # The same, of groups.json.
    expert_load: dict[str, Any] | None = None  # A `step`, and in `layers` each expert's tokens.
    sheets: dict[str, list[Sheet]] = field(default_factory=dict)  # By kind, newest first: step 0's and its newest.
    warnings: list[str] = field(default_factory=list)

    @property
    def last_step(self) -> int:
        return self.series["step"][-1][0] if self.series else 0


def read_content(run: Run) -> ReportContent:
    content = ReportContent(run)

    def optional[T](path: Path, read: Callable[[Path], T]) -> T | None:
        try:
            return read(path) if path.exists() else None
        except OSError as error:
            content.warnings.append(f"{path} is left out: {error.strerror}")
        except (InputError, LookupError, TypeError, ValueError, AttributeError, RecursionError, yaml.YAMLError):
            content.warnings.append(f"{path} is left out, as it is not in the form that vlmkit writes")
        return None

    content.series = optional(run.metrics, lambda _: _series(run, content.warnings)) or {}
    content.total_steps = optional(run.manifest, lambda path: _count(read_json(path)["steps"]))
    content.config = optional(run.config, _config)
    content.answers = optional(run.samples, _answers)
    content.groups = optional(run.groups, _groups)
    content.expert_load = optional(run.expert_load, _expert_load)
    written = [(kind, step) for kind in SHEET_KINDS for step in run.scored_steps(kind)]
    written.sort(key=lambda each: (each[1] > 0, optional(run.sheet(*each), lambda path: path.stat().st_mtime_ns) or 0))
    for kind in dict.fromkeys(kind for kind, _ in reversed(written)):
        steps = sorted({0, dict(written)[kind]})
        if sheets := [sheet for step in steps if (sheet := optional(run.sheet(kind, step), _sheet)) and sheet.figures]:
            content.sheets[kind] = sheets
    return content


def _series(run: Run, warnings: list[str]) -> dict[str, list[Point]]:
    whole_lines = run.metrics.read_bytes().count(b"\n")  # The last may be half written.
    lines = [line for line in run.read_metrics() if 0 <= line["step"] < _LARGEST]
    if len(lines) < whole_lines:
        warnings.append(f"{run.metrics}: {whole_lines - len(lines):,} of its lines cannot be read, and are left out")
    by_step: dict[str, dict[int, float | None]] = defaultdict(dict)
    for line in lines:
        for name, value in line.items():
            by_step[name][line["step"]] = value if type(value) in (int, float) and abs(value) < _LARGEST else None
    return {name: sorted(values.items()) for name, values in by_step.items()}


def _config(path: Path) -> str:
    config = _without_secrets(yaml.safe_load(path.read_bytes()))
    return _LOGIN.sub("(hidden)", yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=math.inf))


def _without_secrets(value: Any, key: str = "") -> Any:
    if _SECRET.search(key) and not (value is None or isinstance(value, bool)):
        return "(hidden)"
    if isinstance(value, dict):
        return {name: _without_secrets(item, str(name)) for name, item in value.items()}
    return list(map(_without_secrets, value)) if isinstance(value, list) else value


def _answers(path: Path) -> dict[str, Any]:
    written, texts = read_json(path), ("source", "prompt", "expected", "answer")
    samples: list[Any] = [
        {"images": list(each["images"])} | {key: str(each[key]) for key in texts} for each in written["samples"]
    ]
    if not all(_IMAGE.fullmatch(image) for sample in samples for image in sample["images"]):
        raise ValueError
    return {"step": _count(written["step"]), "samples": samples}


def _groups(path: Path) -> dict[str, Any]:
    written, groups = read_versioned(path, GROUPS_FORMAT), []
    for each in written["groups"]:
        if not all(map(_IMAGE.fullmatch, each["images"])):
            raise ValueError
        rewards = (None if reward is None else float(reward) for reward in each["rewards"])
        answers = sorted(zip(rewards, map(str, each["answers"]), strict=True), key=lambda pair: -(pair[0] or 0))
        texts = {key: str(each[key]) for key in ("source", "prompt", "expected")}
        groups.append(texts | {"images": each["images"], "answers": answers})
    return {"step": _count(written["step"]), "groups": groups}


def _sheet(path: Path) -> Sheet:
    sheet = Sheet.read(path)
    for entry in sheet.entries.values():
        if not all(map(_IMAGE.fullmatch, entry.images)):
            raise ValueError
        entry.scores = {name: each for name, each in entry.scores.items() if each is not None and abs(each) < _LARGEST}
        entry.texts = {name: _as_texts(name, each) for name, each in entry.texts.items()}
    return sheet


def _as_texts(name: str, value: Any) -> Any:
    if name == "errors":
        return {scorer: str(error) for scorer, error in dict(value).items()}
    return list(map(str, value)) if name == "references" else str(value or "")


def _expert_load(path: Path) -> dict[str, Any]:
    written = read_json(path)
    layers = {layer: [float(_count(count)) for count in tokens] for layer, tokens in written["layers"].items()}
    if not layers or not all(layers.values()):
        raise ValueError
    return {"step": _count(written["step"]), "layers": dict(sorted(layers.items(), key=lambda entry: int(entry[0])))}


def _count(value: Any) -> int:
    if not 0 <= value < _LARGEST:
        raise ValueError
    return math.floor(value)
