"""Several runs side by side. Each is set against the first."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from vlmkit.base.text import shown
from vlmkit.report.content import ReportContent
from vlmkit.report.verdict import Verdict

_BOOKKEEPING = ("run.dir", "chosen", "choose")


class Comparison:
    def __init__(self, runs: Sequence[ReportContent]) -> None:
        self.runs, names = runs, [each.run.path.name for each in runs]
        self.names = names if len(set(names)) == len(names) else [shown(each.run.path) for each in runs]
        kinds = ("eval", "val") if all("eval" in each.sheets for each in runs) else ("val", "eval")
        self.sheets = [next((each.sheets[kind][-1] for kind in kinds if kind in each.sheets), None) for each in runs]
        self.figures = list(dict.fromkeys(name for sheet in self.sheets if sheet for name in sheet.figures))
        self.verdicts = [
            Verdict(name, self.sheets[0] if place else None, sheet) if sheet else None
            for place, (name, sheet) in enumerate(zip(self.names, self.sheets, strict=True))
        ]

    def differences(self) -> list[tuple[str, list[str]]]:
        """Return each key whose value is not the same in all, with its values."""
        configs = [dict(_leaves(yaml.safe_load(each.config))) if each.config else None for each in self.runs]
        known = [config for config in configs if config is not None]
        keys = dict.fromkeys(key for config in known for key in config if key not in _BOOKKEEPING)
        differing = (key for key in keys if len({config.get(key, "null") for config in known}) > 1)
        return [(key, [config.get(key, "") if config else "" for config in configs]) for key in differing]


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
