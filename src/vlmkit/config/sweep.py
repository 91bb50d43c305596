"""`--multirun`: Hydra's sweep syntax, as one list of words for each run."""

import re
from collections.abc import Sequence
from typing import Any, cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from vlmkit.base.errors import InputError
from vlmkit.config.overrides import CONFIG_DIR, POINT, parse_overrides
from vlmkit.config.search import SearchPath


def _as_sweep(word: str) -> Override | None:
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException:  # A path, say, which is then the same in every run.
        return None
    return override if override.is_sweep_override() else None


def sweep_points(words: Sequence[str]) -> list[list[str]]:
    """Return each run's words, the last of which names its folder."""
    parsed = [(word, _as_sweep(word)) for word in words]
    shared, sweeps = [word for word, sweep in parsed if not sweep], [sweep for _, sweep in parsed if sweep]
    if not sweeps:
        raise InputError("--multirun has nothing to sweep; give a key several values, as in optim.lr=1e-5,2e-5")
    places = parse_overrides([word for word in shared if word.startswith(("recipe=", CONFIG_DIR))])
    for sweep in sweeps:  # Where glob() finds a group's options.
        sweep.config_loader = cast(Any, SearchPath(places.recipe, places.folders))
    try:
        (points,) = BasicSweeper.split_arguments(sweeps, max_batch_size=None)
    except HydraException as error:
        raise InputError(f"--multirun: {error}; list the values, or use range(START,STOP,STEP)") from None
    if not points:
        raise InputError("--multirun has a range() or glob() with no values; widen it")
    names = ["+".join(re.sub(r"[^\w.=-]+", "_", word.lstrip("+"), flags=re.A)[-80:] for word in own) for own in points]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"--multirun would put two runs in the folder {twice}; give values that differ")
    return [[*shared, *own, f"{POINT}={name}"] for name, own in zip(names, points, strict=True)]
