"""`parallel=auto`: the planner's first choice of a layout."""

import shlex
from collections.abc import Collection
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.keys import with_keys
from vlmkit.config.schema import Config
from vlmkit.job.job import Job
from vlmkit.planning.devices import device_of
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.search import RECOMPUTE, Search, as_words, keys_of, layout_keys, worth_typing
from vlmkit.resolve.machine import rank_count

CHOSEN = {"parallel.auto": False}


def leaves_layout_open(config: Config) -> bool:
    return config.parallel.auto or "parallel.auto" in config.choose


def fixed_keys(config: Config, typed: Collection[str]) -> dict[str, Any]:
    """Return the typed keys of the layout and, under `auto`, the degrees that a recipe sets beside it."""
    defaults = layout_keys(Config())
    return {
        key: value
        for key, value in layout_keys(config).items()
        if value is not None
        and (key in typed or (config.parallel.auto and key != RECOMPUTE and value != defaults[key]))
    }


def with_best_layout(job: Job, typed: Collection[str], elsewhere: bool) -> tuple[Config, str]:
    """Return the job's config with the choice, and a line about it. If nothing fits, it is the nearest miss."""
    config, ranks = job.config, rank_count(job.config)
    device, fixed = device_of(config, elsewhere), fixed_keys(config, typed)
    search = Search(planner_of(job, device), fixed)
    chosen = next(iter(search.best(ranks, 1)), None) or search.lightest(ranks)
    if not chosen:
        given = f" with {' '.join(as_words(fixed))}" if fixed else ""
        raise InputError(
            f"parallel=auto finds no layout of {config.name}{given} that shares train.global_batch="
            f"{config.train.global_batch} among {ranks} ranks; change the batch, the degrees or the number of ranks"
        )
    config = with_keys(config, keys_of(chosen, job.architecture.decoder.layers) | CHOSEN)
    planned = f"{chosen.peak / 2**30:,.2f} GiB planned on each of {ranks} x {device.name}"
    return config, f"parallel=auto chose {shown_layout(config)}, with {planned}"


def shown_layout(config: Config) -> str:
    return shlex.join(worth_typing(layout_keys(config)))
