"""Settle a layout, or say which numbers clash and which values work."""

import functools
import math

from vlmkit.base.errors import InputError, alternatives
from vlmkit.config.schema import Config, Layout, ParallelConfig, TrainConfig
from vlmkit.models.architecture import Architecture

_MOST_SUGGESTED = 128
_POOL_RANKS = 8  # The GPUs that NVLink usually joins.


@functools.cache
def divisors(number: int) -> list[int]:
    return [value for value in range(1, number + 1) if number % value == 0]


def _check_divides(key: str, degree: int, sizes: list[tuple[str, int]], model: str, also: int = 0) -> None:
    for what, size in sizes:
        if size % degree:
            common = math.gcd(also, *(size for _, size in sizes))
            working = alternatives(each for each in divisors(common) if each <= _MOST_SUGGESTED)
            raise InputError(f"{key}={degree} does not divide the {size:,} {what} of {model}; use {working}")


def check_degrees(parallel: ParallelConfig, architecture: Architecture, model: str, fp8: bool = False) -> None:
    decoder, experts = architecture.decoder, architecture.decoder.experts
    _check_divides("parallel.tp", parallel.tp, decoder.split_sizes, model)
    if fp8:
        sizes = [size for sublayer in decoder.sublayers for size in sublayer.fp8_split_sizes()]
        _check_divides("parallel.tp", parallel.tp, sizes, model)

    encoder_tp = parallel.encoder_tp or parallel.tp
    if parallel.tp % encoder_tp:
        working = alternatives(divisors(parallel.tp))
        raise InputError(f"parallel.encoder_tp={encoder_tp} does not divide parallel.tp={parallel.tp}; use {working}")
    sizes = [*architecture.tower.split_sizes(), *architecture.projector.split_sizes()]
    _check_divides("parallel.encoder_tp", encoder_tp, sizes, model, also=parallel.tp)

    if experts:
        _check_divides("parallel.ep", parallel.ep, [("experts", experts.count)], model)
        unit = 16 if fp8 else 8  # Grouped matrix products need rows of a multiple of 16 bytes.
        if experts.ffn % unit or decoder.hidden % unit:
            raise InputError(f"the experts of {model} are {decoder.hidden} x {experts.ffn}; use multiples of {unit}")
        sizes = [(f"groups of {unit} channels in each expert", experts.ffn // unit)]
        _check_divides("parallel.etp", parallel.etp or parallel.tp, sizes, model)
    elif parallel.ep > 1 or (parallel.etp or 1) > 1:
        key, degree = ("ep", parallel.ep) if parallel.ep > 1 else ("etp", parallel.etp)
        raise InputError(f"parallel.{key}={degree} splits experts, and {model} has none; use 1")

    if parallel.encoder_pp > 1:
        raise InputError(f"parallel.encoder_pp={parallel.encoder_pp}: the tower takes one stage at most; use 0 or 1")
    if parallel.vpp > 1 and parallel.pp == 1:
        raise InputError(
            f"parallel.vpp={parallel.vpp} interleaves pipeline stages; set parallel.pp to 2 or more, or use 1"
        )
    if parallel.pp * parallel.vpp > decoder.layers:
        raise InputError(
            f"parallel.pp={parallel.pp} x parallel.vpp={parallel.vpp} is more than the {decoder.layers} layers of "
            f"{model}; keep the product to {decoder.layers} or less"
        )


def _expert_tp(parallel: ParallelConfig, architecture: Architecture) -> int:
    return (parallel.etp if architecture.decoder.experts else None) or parallel.tp


def fewest_ranks(parallel: ParallelConfig, architecture: Architecture) -> int:
    """A stage's ranks are divided one way for attention, and another way for the experts."""
    per_stage = math.lcm(parallel.tp * parallel.cp, parallel.ep * _expert_tp(parallel, architecture))
    return per_stage * (parallel.pp + parallel.encoder_pp)


def settle_layout(parallel: ParallelConfig, architecture: Architecture, ranks: int) -> Layout:
    """The degrees must have passed `check_degrees`."""
    fewest, etp = fewest_ranks(parallel, architecture), _expert_tp(parallel, architecture)
    if ranks % fewest:
        degrees = {"tp": parallel.tp, "cp": parallel.cp, "pp": parallel.pp, "ep": parallel.ep}
        degrees["etp"] = etp if architecture.decoder.experts else 1
        words = [f"parallel.{key}={degree}" for key, degree in degrees.items() if degree > 1]
        if parallel.encoder_pp:
            words.append("parallel.encoder_pp=1")
        raise InputError(
            f"{' '.join(words)} needs a multiple of {fewest} ranks, and launcher.devices is {ranks}; use "
            f"launcher.devices={math.ceil(ranks / fewest) * fewest}, lower degrees, or parallel=single"
        )
    return Layout(
        stage_layers=stage_layers(parallel, architecture.decoder.layers),
        dp=ranks // (parallel.tp * parallel.cp * (parallel.pp + parallel.encoder_pp)),
        tp=parallel.tp,
        sp=parallel.sp and parallel.tp > 1,
        pp=parallel.pp,
        vpp=parallel.vpp,
        cp=parallel.cp,
        ep=parallel.ep,
        etp=etp,
        encoder_pp=parallel.encoder_pp,
        encoder_tp=parallel.encoder_tp or parallel.tp,
    )


def stage_layers(parallel: ParallelConfig, layers: int) -> tuple[int, ...]:
    chunks = parallel.pp * parallel.vpp
    # The first chunk also has the tower and the last the loss, so those in between get the odd layers.
    even = [layers // chunks + (0 < chunk <= layers % chunks) for chunk in range(chunks)]
    split = parallel.pp_layers or even
    if len(split) != chunks or sum(split) != layers or min(split) < 1:
        raise InputError(
            f"parallel.pp_layers={split} must share the {layers} layers among pp x vpp = {chunks} chunks, "
            f"one or more each; use, for example, [{','.join(map(str, even))}]"
        )
    # A tower's own stage has no decoder layers, and only passes on the later rounds of an interleaved pipeline.
    rounds = (split[start : start + parallel.pp] for start in range(0, chunks, parallel.pp))
    return tuple(count for counts in rounds for count in [0] * parallel.encoder_pp + counts)


def micro_batch_multiple(layout: Layout) -> int:
    """The interleaved schedule takes micro-batches in rounds of one per stage."""
    return layout.stages if layout.vpp > 1 else 1


def tower_pool(config: Config, architecture: Architecture, layout: Layout) -> int:
    """Return how many data-parallel ranks can share their towers' work: those of a node, as far as the heads go."""
    wish = config.train.pool_towers
    if not wish or layout.encoder_pp or config.objective or (wish == "auto" and layout.dp < _POOL_RANKS):
        return 1
    heads = math.gcd(*(attention.heads for attention in architecture.tower.encoder.attentions))
    whole = math.gcd(heads, config.launcher.devices or layout.world)
    fits = [size for size in divisors(layout.dp) if whole % (size * layout.sequence_shards) == 0]
    return max((size for size in fits if size * layout.sequence_shards <= _POOL_RANKS), default=1)


def check_batch(train: TrainConfig, layout: Layout) -> None:
    rows = layout.dp * train.micro_batch * micro_batch_multiple(layout)
    if train.global_batch % rows:
        stages = f" x {layout.stages} interleaved stages" if layout.vpp > 1 else ""
        nearest = sorted({max(1, rounded(train.global_batch / rows)) * rows for rounded in (math.floor, math.ceil)})
        raise InputError(
            f"train.global_batch={train.global_batch} is not a multiple of {layout.dp} data-parallel ranks x "
            f"train.micro_batch={train.micro_batch}{stages}; use {alternatives(nearest)}"
        )
