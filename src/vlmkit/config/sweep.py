"""`--multirun`: Hydra's sweep syntax, as one list of words for each run."""

import re
from collections.abc import Sequence

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from vlmkit.base.errors import InputError


def _as_sweep(word: str) -> Override | None:
    try:
        override = OverridesParser.create().parse_override(word.lstrip("+"))
    except HydraException:  # A path, say, which is then the same in every run.
        return None
    return override if override.is_sweep_override() else None


def sweep_points(words: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the words that all runs share, and each run's own by a name for its folder."""
    parsed = [(word, _as_sweep(word)) for word in words]
    sweeps = [sweep for _, sweep in parsed if sweep]
    if not sweeps:
        raise InputError("--multirun has nothing to sweep; give a key several values, as in optim.lr=1e-5,2e-5")
    try:
        (points,) = BasicSweeper.split_arguments(sweeps, max_batch_size=None)
    except HydraException as error:
        raise InputError(f"--multirun: {error}; list the values, or use range(START,STOP,STEP)") from None
    names = ["+".join(re.sub(r"[^A-Za-z0-9_.=-]+", "_", word)[-80:] for word in point) for point in points]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"--multirun would put two runs in the folder {twice}; give values that differ")
    return [word for word, sweep in parsed if not sweep], dict(zip(names, points, strict=True))
