"""`parallel=auto`: the planner's first choice, or the layout that the run already has."""

import contextlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.compose import compose
from vlmkit.config.files import typed_path
from vlmkit.config.overrides import Overrides
from vlmkit.config.schema import Config
from vlmkit.job.job import Job, Task
from vlmkit.planning.devices import device_of
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.search import RECOMPUTE, Search, as_words, keys_of, layout_keys, worth_typing
from vlmkit.resolve.fit import shortfall
from vlmkit.resolve.machine import rank_count
from vlmkit.runs.folder import RunFolder

CHOSEN = "parallel.auto=false"


def fixed_keys(config: Config, typed: dict[str, Any]) -> dict[str, Any]:
    """Return the typed keys of the layout and, under `auto`, the degrees that a recipe sets beside it."""
    defaults = layout_keys(Config())
    return {
        key: value
        for key, value in layout_keys(config).items()
        if value is not None
        and (key in typed or (config.parallel.auto and key != RECOMPUTE and value != defaults[key]))
    }


def choose_layout(job: Job, typed: dict[str, Any], elsewhere: bool) -> str:
    """Write the choice into the job's config, and return a line about it. If nothing fits, it is the nearest miss."""
    config, ranks = job.config, rank_count(job.config)
    device, fixed = device_of(config, elsewhere), fixed_keys(config, typed)
    search = Search(planner_of(job, device), fixed)
    chosen = next(iter(search.best(ranks, 1)), None) or search.lightest(ranks)
    if not chosen:
        given = f" with {' '.join(as_words(fixed))}" * bool(fixed)
        raise InputError(
            f"parallel=auto finds no layout of {config.name}{given} that shares train.global_batch="
            f"{config.train.global_batch} among {ranks} ranks; change the batch, the degrees or the number of ranks"
        )
    keys = keys_of(chosen, job.architecture.decoder.layers)
    degrees = {key.removeprefix("parallel."): value for key, value in keys.items() if key != RECOMPUTE}
    config.parallel, config.train.recompute = replace(config.parallel, auto=False, **degrees), chosen.recompute
    return (
        f"parallel=auto chose {_shown(config)}, with {chosen.peak / 2**30:,.2f} GiB planned on each of {ranks} x "
        f"{device.name}"
    )


def earlier_choice(
    config: Config,
    typed: dict[str, Any],
    words: Sequence[str],
    task: Task,
    settle: Callable[[Sequence[str], Task], Job],
    say: Callable[[str], None],
) -> Job | None:
    """Return the job under the layout of its run's checkpoints, if that can still run. `verify` takes `train`'s."""
    if task == Task.VERIFY:
        chosen = settle(words, Task.TRAIN).config
        say(f"parallel=auto would train with {_shown(chosen)}")
        return settle([*words, CHOSEN, *as_words(layout_keys(chosen))], task)
    run = RunFolder(Path(typed_path("run.dir", str(config.run.dir))))
    if not (run.saved_steps() and run.config.is_file()):
        return None
    run.check_format()
    recorded = layout_keys(compose(Overrides(str(run.config))))
    with contextlib.suppress(InputError):
        job = settle([*words, CHOSEN, *as_words(recorded | fixed_keys(config, typed))], task)
        if not shortfall(job):
            say(f"parallel=auto keeps the run's layout: {_shown(job.config)}")
            return job
    return None


def _shown(config: Config) -> str:
    return shlex.join(worth_typing(layout_keys(config)))
