"""Which weights a freeze policy leaves out of training. Patterns are globs over the Hugging Face names."""

import difflib
from collections.abc import Mapping
from fnmatch import fnmatchcase

from vlmkit.config.sections.model import FreezeConfig
from vlmkit.errors import InputError
from vlmkit.weights.table import Weight


def frozen_keys(freeze: FreezeConfig, table: Mapping[str, Weight]) -> frozenset[str]:
    by_part = {key for key, weight in table.items() if getattr(freeze, weight.part)}
    by_pattern = _matched("freeze.patterns", freeze.patterns, table)
    return frozenset((by_part | by_pattern) - _matched("freeze.except_patterns", freeze.except_patterns, table))


def _matched(key: str, patterns: list[str], table: Mapping[str, Weight]) -> set[str]:
    names = [name for weight in table.values() for name in (*weight.published, *weight.aliases)]
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            inside = any(fnmatchcase(name, f"*{pattern}*") for name in names)
            example = difflib.get_close_matches(pattern, names, n=1, cutoff=0)[0]
            hint = f"did you mean *{pattern}*?" if inside else f"write a glob over names such as {example}"
            raise InputError(f"{key}: {pattern} matches no weight; {hint}")
        matched |= found
    for weight in table.values():
        if 0 < len(matched.intersection(weight.published)) < len(weight.published):
            raise InputError(f"{key} matches part of {weight.name}, which train as one tensor; match all or none")
    return {weight.key for weight in table.values() if matched.intersection((*weight.published, *weight.aliases))}
