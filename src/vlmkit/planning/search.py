"""Rank the layouts that fit by their estimated step time."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vlmkit.base.errors import InputError
from vlmkit.config.schema import Config, Layout, ParallelConfig
from vlmkit.planning.estimate import Estimate, Planner
from vlmkit.planning.layout import check_degrees, divisors, settle_layout, stage_layers
from vlmkit.planning.work import heaviest_work

DEGREES = ("tp", "sp", "pp", "vpp", "pp_layers", "cp", "ep", "etp", "encoder_pp", "encoder_tp")
RECOMPUTE = "train.recompute"
RECOMPUTES = ("none", "selective", "full")
_INTERLEAVINGS = (1, 2, 4)
_LEAST_CHUNK = 3  # Layers, on average, where stages are interleaved.
_MOST_STAGES = 16
_MOST_CP = 16
_LIGHTEST_TRIED = 12
_MOST_DEVICES = 4096

Fixed = Mapping[str, Any]  # Dotted keys that the search must leave as they are.


class _Option(NamedTuple):
    least_seconds: float
    least_bytes: float
    layout: Layout
    recomputes: tuple[str, ...]  # Those under which it might fit.


def layout_keys(config: Config) -> dict[str, Any]:
    """Return the keys that the search chooses, as the config has them."""
    return {f"parallel.{name}": getattr(config.parallel, name) for name in DEGREES} | {
        RECOMPUTE: config.train.recompute
    }


def keys_of(estimate: Estimate, layers: int) -> dict[str, Any]:
    """Return the keys that give this layout, with the default wherever that does."""
    layout = estimate.layout
    split = [count for count in layout.stage_layers if count]
    even = stage_layers(ParallelConfig(pp=layout.pp, vpp=layout.vpp), layers)
    keys = {name: getattr(layout, name, None) for name in DEGREES} | {
        "sp": layout.sp or layout.tp == 1,
        "pp_layers": None if tuple(split) == even else split,
        "etp": None if layout.etp == layout.tp else layout.etp,
        "encoder_tp": None if layout.encoder_tp == layout.tp else layout.encoder_tp,
    }
    return {f"parallel.{name}": value for name, value in keys.items()} | {RECOMPUTE: estimate.recompute}


def as_words(keys: Mapping[str, Any]) -> list[str]:
    def spelled(value: Any) -> str:
        return "null" if value is None else str(value).lower().replace(" ", "")

    return [f"{key}={spelled(value)}" for key, value in keys.items()]


def worth_typing(keys: Mapping[str, Any], *bases: Config) -> list[str]:
    """Return the words that turn the layout of each base into this one, and those that a reader looks for."""
    had, always = [layout_keys(base) for base in (Config(), *bases)], ("parallel.tp", "parallel.pp", RECOMPUTE)
    return as_words(
        {key: value for key, value in keys.items() if key in always or any(each[key] != value for each in had)}
    )


class Search:
    def __init__(self, planner: Planner, fixed: Fixed) -> None:
        self.planner, self.fixed, self.architecture = planner, fixed, planner.job.architecture
        self._recomputes: tuple[str, ...] = (fixed[RECOMPUTE],) if RECOMPUTE in fixed else RECOMPUTES
        self._allows = functools.cache(self._model_allows)

    def best(self, ranks: int, count: int) -> list[Estimate]:
        """Return the fastest that fit, of which no two have the same `tp`, `cp`, stages and `ep`.

        One row of images would end a run, so they also fit that, if any does.
        """
        planner, options = self.planner, sorted(self._options(ranks), key=lambda option: option.least_seconds)
        work = heaviest_work(planner.job.config, self.architecture)
        heavy = Planner(planner.job, planner.device, planner.per_node, work) if work and options else None
        return (heavy and self._ranked(options, count, heavy)) or self._ranked(options, count, planner)

    def _ranked(self, options: list[_Option], count: int, judge: Planner) -> list[Estimate]:
        found: dict[tuple[int, ...], Estimate] = {}
        to_beat = math.inf
        for option in options:
            if option.least_seconds >= to_beat:
                break
            layout = option.layout
            kind = layout.tp, layout.cp, layout.stages, layout.ep
            limit = min(to_beat, found[kind].seconds if kind in found else math.inf)
            if option.least_seconds < limit and (estimate := self._fastest(option, judge, limit)):
                found[kind] = estimate
                times = sorted(each.seconds for each in found.values())
                to_beat = times[count - 1] if len(times) >= count else math.inf
        fastest = sorted(found.values(), key=lambda each: each.seconds)[:count]
        return [exact for each in fastest if (exact := self._exact(each)).fits]

    def lightest(self, ranks: int) -> Estimate | None:
        """Return the layout that comes nearest to fitting, or None if no layout suits these ranks and the batch."""
        options = heapq.nsmallest(_LIGHTEST_TRIED, self._options(ranks, True), key=lambda option: option.least_bytes)
        recompute = self._recomputes[-1]
        layouts = (layout for option in options for layout in self._splits(option.layout, recompute))
        estimates = [self.planner.estimate(layout, recompute, exact=False) for layout in layouts]
        return self._exact(min(estimates, key=lambda each: each.tensors)) if estimates else None

    def fewest(self, below: int | None = None) -> Estimate | None:
        """Return a layout that fits the fewest devices: part of one node, or whole nodes."""
        per_node, end = self.planner.per_node, below or _MOST_DEVICES + 1
        least = int(self.planner.mean_state(Layout((1,))) / self.planner.device.memory)
        for ranks in itertools.chain(range(1, min(per_node, end)), range(per_node, end, per_node)):
            options = sorted(self._options(ranks), key=lambda option: option.least_bytes) if ranks > least else []
            fits = any(self._fastest(option, self.planner) for option in options[:_LIGHTEST_TRIED])
            if fits and (best := self.best(ranks, 1)):
                return best[0]
        return None

    def _exact(self, estimate: Estimate) -> Estimate:
        return self.planner.estimate(estimate.layout, estimate.recompute)

    def _fastest(self, option: _Option, judge: Planner, limit: float = math.inf) -> Estimate | None:
        """Return its fastest form that `judge` finds to fit, if that takes under `limit` seconds."""
        for recompute in option.recomputes:
            times = {each: self.planner.seconds(each, recompute) for each in self._splits(option.layout, recompute)}
            if min(times.values()) >= limit:
                break
            for layout in sorted(times, key=times.__getitem__):
                if times[layout] < limit and judge.estimate(layout, recompute, exact=False).fits:
                    return self.planner.estimate(layout, recompute, exact=False)
        return None

    def _splits(self, layout: Layout, recompute: str) -> list[Layout]:
        """With the layers shared out evenly, and so as to offset the tower and the loss."""
        if layout.pp == 1 or "parallel.pp_layers" in self.fixed:
            return [layout]
        return [layout, replace(layout, stage_layers=_levelled(layout, *self.planner.end_weights(layout, recompute)))]

    def _options(self, ranks: int, even_too_large: bool = False) -> Iterator[_Option]:
        """Bound each layout's time and memory from below, by taking its stages to be alike."""
        planner, device = self.planner, self.planner.device
        for layouts in self._layouts(ranks):
            plain = layouts[0]
            state, waiting = planner.mean_state(plain), (min(planner.rounds(plain), plain.stages) + 1) / 2

            def need(tensors: float, plain: Layout = plain) -> float:
                held = device.tensor_bytes([tensors] * plain.stages, plain, planner.per_node)
                return held + device.allowance(held, plain, planner.per_node)

            if need(state) > device.memory and not even_too_large:
                continue
            recomputes, least_bytes = self._recomputes, state
            while recomputes:
                least_bytes = state + planner.whole_saved(plain, recomputes[0]) * waiting / plain.stages
                if need(least_bytes) <= device.memory and not even_too_large:
                    break
                recomputes = recomputes[1:]
            if recomputes or even_too_large:
                total = planner.clock.seconds(planner.whole_load((recomputes or self._recomputes)[0]), plain)
                for layout in layouts:
                    seconds = planner.step_seconds(layout, total / layout.stages, total)
                    yield _Option(seconds, least_bytes, layout, recomputes)

    def _layouts(self, ranks: int) -> Iterator[list[Layout]]:
        """Yield the valid layouts, in groups that differ only in how they use the same stages."""
        train, decoder, per_node = self.planner.job.config.train, self.architecture.decoder, self.planner.per_node
        for tp in self._values("tp", ranks, per_node):
            fitting = (size for size in reversed(divisors(tp)) if self._allows(tp=tp, encoder_tp=size))
            encoder_tp = self.fixed.get("parallel.encoder_tp") or next(fitting, 1)
            if not self._allows(tp=tp, encoder_tp=encoder_tp):
                continue
            # Context ranks beyond the heads would work on padding.
            for cp in self._values("cp", math.gcd(ranks // tp, decoder.heads // tp), _MOST_CP):
                for stages in divisors(ranks // (tp * cp)) if ranks % (tp * cp) == 0 else ():
                    rounds, odd = divmod(train.global_batch, ranks // (tp * cp * stages) * train.micro_batch)
                    pipelines = [] if odd else list(self._pipelines(stages, rounds))
                    for ep, etp in self._expert_splits(ranks // stages, tp) if pipelines else ():
                        shared: dict[str, Any] = {"tp": tp, "cp": cp, "ep": ep, "etp": etp, "encoder_tp": encoder_tp}
                        shared["sp"] = self.fixed.get("parallel.sp", True)
                        yield [
                            settle_layout(ParallelConfig(**shared, **pipeline), self.architecture, ranks)
                            for pipeline in pipelines
                        ]

    def _values(self, name: str, whole: int, most: int) -> list[int]:
        if value := self.fixed.get(f"parallel.{name}"):
            return [value]
        return [value for value in divisors(whole) if value <= most]

    def _pipelines(self, stages: int, rounds: int) -> Iterator[dict[str, Any]]:
        split, layers = self.fixed.get("parallel.pp_layers"), self.architecture.decoder.layers
        for encoder_pp in [self.fixed["parallel.encoder_pp"]] if "parallel.encoder_pp" in self.fixed else (0, 1):
            pp = stages - encoder_pp
            if pp != self.fixed.get("parallel.pp", min(max(pp, 1), _MOST_STAGES)):
                continue
            usual = [vpp for vpp in _INTERLEAVINGS if vpp == 1 or _LEAST_CHUNK * pp * vpp <= layers]
            for vpp in [self.fixed["parallel.vpp"]] if "parallel.vpp" in self.fixed else usual:
                interleaves = vpp == 1 or (pp > 1 and rounds % stages == 0)
                if interleaves and pp * vpp <= layers and (not split or len(split) == pp * vpp):
                    yield {"pp": pp, "vpp": vpp, "encoder_pp": encoder_pp, "pp_layers": split}

    def _expert_splits(self, stage_ranks: int, tp: int) -> Iterator[tuple[int, int]]:
        """Experts are cut up only once there are none left to share out."""
        if not (experts := self.architecture.decoder.experts):
            yield 1, tp
            return
        is_free = not (self.fixed.get("parallel.ep") or self.fixed.get("parallel.etp"))
        for ep in self._values("ep", math.gcd(stage_ranks, experts.count), experts.count):
            for etp in self._values("etp", stage_ranks, self.planner.per_node):
                suits = stage_ranks % (ep * etp) == 0 and (not is_free or ep == math.gcd(ep * etp, experts.count))
                if suits and self._allows(ep=ep, etp=etp):
                    yield ep, etp

    def _model_allows(self, **degrees: Any) -> bool:
        try:
            fp8 = self.planner.job.config.train.precision == "fp8"
            check_degrees(replace(ParallelConfig(etp=1), **degrees), self.architecture, "", fp8)
        except InputError:
            return False
        return True


def _levelled(layout: Layout, front: float, head: float) -> tuple[int, ...]:
    """Give each layer to the stage with the least to do, and there to such a chunk. The ends weigh so many layers."""
    split, stages = [min(1, count) for count in layout.stage_layers], layout.stages
    loads = [float(count) for count in split]
    loads[0] += front
    loads[-1] += head
    queue = sorted((sum(loads[stage::stages]), stage) for stage in range(layout.encoder_pp, stages))
    for _ in range(sum(layout.stage_layers) - sum(split)):
        load, stage = queue[0]
        heapq.heapreplace(queue, (load + 1, stage))
        chunk = min(range(stage, len(split), stages), key=loads.__getitem__)
        split[chunk] += 1
        loads[chunk] += 1
    return tuple(split)
