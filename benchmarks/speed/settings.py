"""Each trainer's fastest settings, as searched for and kept in settings.yaml."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from benchmarks.speed.contenders import Contender
from benchmarks.speed.race import Race, Rules
from benchmarks.speed.trial import Trial

KEYS = ("batch", "attention", "compile")
_FILE = Path(__file__).with_name("settings.yaml")
_HEADER = "# The fastest settings that keep the loss. `make bench ARGS=--search` finds them again.\n"
_PAIRS = 3


def best_trial(contender: Contender, trial: Trial, row: str, again: Sequence[str], rules: Rules) -> Trial:
    """Search for the keys in `again`. On a GPU, where memory decides, a new row is searched for in any case."""
    keys: Sequence[str] = KEYS
    if contender.name == "vlmkit":
        trial, keys = replace(trial, compile="layers"), ("batch",)
        if not trial.on_gpu:  # A step is about one row, as packing would make it.
            return replace(trial, batch=trial.per_step)
    name, kept = f"{row}, {contender.name}", yaml.safe_load(_FILE.read_text())
    trial = replace(trial, **{"batch": 1 if trial.on_gpu else 2} | kept.get(name, {}))
    for key in keys:
        if key in again or (trial.on_gpu and key not in kept.get(name, ())):
            trial = _fastest(contender, trial, key, replace(rules, most_pairs=min(rules.most_pairs, _PAIRS)))
            kept[name] = kept.get(name, {}) | {key: getattr(trial, key)}
            _FILE.write_text(_HEADER + yaml.safe_dump(kept, default_flow_style=None, sort_keys=False, width=120))
    if name not in kept:
        print(f"  {name}: its settings are a guess until --search has run", file=sys.stderr)
    return replace(trial, batch=min(trial.batch, trial.per_step))


def _choices(trial: Trial, key: str) -> list[Any]:
    """The first is the plainest, whose loss the others must keep. Padded images change that of mllama."""
    flash = ["flash_attention_2"] * (trial.on_gpu and importlib.util.find_spec("flash_attn") is not None)
    return {
        "batch": [2**power for power in range(trial.per_step.bit_length())],
        "attention": ["sdpa", "eager", *flash],
        "compile": ["nothing", "layers", "model"],
    }[key]


def _fastest(contender: Contender, trial: Trial, key: str, rules: Rules) -> Trial:
    race = Race(rules).run([(contender, replace(trial, **{key: choice})) for choice in _choices(trial, key)])
    times = {}
    for run in race.runs:
        choice = getattr(run.trial, key)
        if not run.void:
            times[choice] = race.lead_over(run).ratio
        print(f"  {contender.name}, {key} {choice}: {run.void or f'{times[choice]:.2f} of the time'}", file=sys.stderr)
    return replace(trial, **{key: min(times, key=times.__getitem__)}) if times else trial
