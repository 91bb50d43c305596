"""Which weights a freeze policy leaves out of training. Patterns are globs over the Hugging Face names."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from vlmkit.base.errors import InputError
from vlmkit.config.sections.model import FreezeConfig
from vlmkit.weights.table import Weight


def frozen_keys(freeze: FreezeConfig, table: Mapping[str, Weight]) -> frozenset[str]:
    by_part = {key for key, weight in table.items() if getattr(freeze, weight.part)}
    by_pattern = matched_keys("freeze.patterns", freeze.patterns, table)
    return frozenset((by_part | by_pattern) - matched_keys("freeze.except_patterns", freeze.except_patterns, table))


def within(freeze: FreezeConfig, table: Mapping[str, Weight]) -> FreezeConfig:
    """Return the policy for a shrunk model, less the patterns for layers that it does not have."""

    def kept(patterns: list[str]) -> list[str]:
        return [pattern for pattern in patterns if matching(pattern, published_names(table))]

    return replace(freeze, patterns=kept(freeze.patterns), except_patterns=kept(freeze.except_patterns))


def published_names(table: Mapping[str, Weight]) -> list[str]:
    return [name for weight in table.values() for name in (*weight.published, *weight.aliases)]


def matching(pattern: str, names: list[str]) -> set[str]:
    return {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}


def matched_keys(key: str, patterns: list[str], table: Mapping[str, Weight]) -> set[str]:
    names = published_names(table)
    matched: set[str] = set()
    for pattern in patterns:
        found = matching(pattern, names)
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
