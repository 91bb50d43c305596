"""How a model is laid out over the ranks."""

from dataclasses import dataclass

from vlmkit.config.sections.limits import at_least


@dataclass
class ParallelConfig:
    auto: bool = False  # Ask the planner. A resolved config holds its answer instead.
    tp: int = at_least(1, 1)
    sp: bool = True
    pp: int = at_least(1, 1)
    vpp: int = at_least(1, 1)
    pp_layers: list[int] | None = None
    cp: int = at_least(1, 1)
    ep: int = at_least(1, 1)
    etp: int | None = at_least(1, None)
    encoder_pp: int = at_least(0, 0)
    encoder_tp: int | None = at_least(1, None)
    overlap: bool = True
