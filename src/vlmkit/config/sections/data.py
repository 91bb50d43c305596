"""What is trained on."""

from dataclasses import dataclass

from vlmkit.config.sections.limits import at_least, one_of


@dataclass
class DataConfig:
    train: str | None = None
    val: str | None = None
    media_root: str | None = None
    seq_length: int = at_least(2, 8192)
    max_sample_length: int | None = at_least(2, None)
    pack: bool = True
    shuffle: bool = True
    workers: int | None = at_least(0, None)
    min_pixels: int | None = at_least(1, None)
    max_pixels: int | None = at_least(1, None)
    on_error: str = one_of("fail", "fail", "skip")
