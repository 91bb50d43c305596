"""How a run steps and saves."""

from dataclasses import dataclass

from vlmkit.config.sections.limits import at_least, one_of


@dataclass
class TrainConfig:
    steps: int | None = at_least(1, None)
    epochs: int | None = at_least(1, 1)
    global_batch: int = at_least(1, 128)
    micro_batch: int = at_least(1, 1)
    precision: str | None = one_of(None, "bf16", "fp32", "fp8")
    recompute: str = one_of("none", "none", "selective", "full")
    seed: int = at_least(0, 1234)
    val_every: int = at_least(0, 500)
    max_skipped_updates: int = at_least(0, 3)  # In a row.
    stall_seconds: int = at_least(0, 1800)


@dataclass
class OptimConfig:
    lr: float = at_least(0, 2e-5)
    min_lr: float | None = at_least(0, None)
    vision_lr: float | None = at_least(0, None)
    projector_lr: float | None = at_least(0, None)
    warmup: float = at_least(0, 0.03)
    schedule: str = one_of("cosine", "cosine", "linear", "constant")
    weight_decay: float = at_least(0, 0.1)
    clip: float = at_least(0, 1.0)
    beta1: float = at_least(0, 0.9)
    beta2: float = at_least(0, 0.95)
    eps: float = at_least(0, 1e-8)


@dataclass
class CheckpointConfig:
    every: int = at_least(0, 500)
    keep: int = at_least(1, 2)
    keep_best: bool = False
    async_save: bool = True
