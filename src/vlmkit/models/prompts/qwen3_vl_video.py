"""Qwen3-VL's video: each pair of frames is shown like an image, after its time in words."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision.transforms.v2.functional import InterpolationMode, resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from vlmkit.config.schema import DataConfig
from vlmkit.data.batch import Patches
from vlmkit.data.conversation import Clip, SampleError, Video
from vlmkit.data.encoding.task_encoder import ImageGrid, VideoEncoder
from vlmkit.data.media.video import Sampling, load_frames
from vlmkit.data.paths import MAX_SAMPLED_FRAMES

VIDEO_MARKUP = "<|vision_start|><|video_pad|><|vision_end|>"


class Qwen3VLVideoEncoder(VideoEncoder):
    placeholder = "<|video_pad|>"

    def __init__(
        self, processor: Any, token_id: int, data: DataConfig, as_patches: Callable[[torch.Tensor, ImageGrid], Patches]
    ) -> None:
        """`processor` is transformers' video processor."""
        self.token_id, self._processor, self._as_patches = token_id, processor, as_patches
        self._frame_pixels, self._pair = data.max_pixels, processor.temporal_patch_size
        self._side = processor.patch_size * processor.merge_size
        most = min(data.video_max_frames or processor.max_frames, MAX_SAMPLED_FRAMES)
        self.sampling = Sampling(data.video_fps or processor.fps, processor.min_frames, most)

    def settings(self) -> Any:
        return [self._processor.to_dict() | {"processor_class": None}, vars(self.sampling), self._frame_pixels]

    def stills(self, clip: Clip, pixel_cap: int | None) -> list[ImageGrid]:
        """The processor's own size limits are for all the frames together, and ours for each."""
        processor, side = self._processor, self._side
        frames, stills = max(len(clip["seconds"]), self._pair), -(-len(clip["seconds"]) // self._pair)
        least, most = processor.size["shortest_edge"], processor.size["longest_edge"]
        if getattr(processor, "cap_pixels_per_frame", False):
            most = frames * max(min(processor.max_video_tokens * side**2, most // frames), int(least * 1.05))
        most = min([most, *(cap * stills * self._pair for cap in (self._frame_pixels, pixel_cap) if cap)])
        try:
            size = smart_resize(frames, clip["height"], clip["width"], self._pair, side, min(least, most), most)
        except ValueError as error:
            raise SampleError(f"the processor refuses its video: {error}; crop or pad it") from None
        return [(size[0] // side, size[1] // side)] * stills

    def expand(self, text: str, clips: Sequence[Clip]) -> str:
        pairs = (itertools.batched(clip["seconds"], self._pair) for clip in clips)
        texts = ("".join(f"<{(pair[0] + pair[-1]) / 2:.1f} seconds>{VIDEO_MARKUP}" for pair in each) for each in pairs)
        return re.sub(f"{re.escape(VIDEO_MARKUP)}|{re.escape(self.placeholder)}", lambda _: next(texts), text)

    def encode(self, video: Video, pixel_cap: int | None) -> list[Patches]:
        """Each frame shrinks as it is decoded, where the processor would hold them all at full size."""
        grids = self.stills(video["clip"], pixel_cap)
        size = [count * self._side for count in grids[0]]
        frames = [
            resize(torch.from_numpy(frame).permute(2, 0, 1), size, InterpolationMode.BICUBIC, antialias=True)
            for frame in load_frames(video)
        ]
        frames += frames[-1:] * (-len(frames) % self._pair)
        pixels = self._processor(
            videos=[torch.stack(frames)],
            do_resize=False,
            do_sample_frames=False,
            input_data_format="channels_first",
            return_tensors="pt",
        )["pixel_values_videos"]
        first, *others = pixels.chunk(len(grids))
        still = self._as_patches(first, grids[0])
        return [still, *(dataclasses.replace(still, pixels=each) for each in others)]
