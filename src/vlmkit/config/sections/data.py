"""What is trained on."""

from dataclasses import dataclass, field
from typing import Any

from vlmkit.config.sections.limits import at_least, one_of


@dataclass
class DataConfig:
    train: str | None = None
    blend: dict[str, Any] | None = field(default_factory=dict)  # Paths and their weights, in place of `train`.
    val: str | None = None
    val_fraction: float = at_least(0, 0.0)
    media_root: str | None = None
    question_key: str | None = None
    answer_key: str | None = None
    caption_prompt: str = "Describe this image."
    pixel_boxes: bool = False
    seq_length: int = at_least(2, 8192)
    max_sample_length: int | None = at_least(2, None)
    pack: bool = True
    shuffle: bool = True
    workers: int | None = at_least(0, None)
    min_pixels: int | None = at_least(1, None)
    max_pixels: int | None = at_least(1, None)
    max_image_tokens: int | None = at_least(1, None)
    video_fps: float | None = at_least(0.001, None)
    video_max_frames: int | None = at_least(2, None)
    on_error: str = one_of("fail", "fail", "skip")
    max_skipped: float = at_least(0, 0.25)
