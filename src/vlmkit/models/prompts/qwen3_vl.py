"""Qwen3-VL's task encoder: an image keeps its shape, and its tokens get a time, a row and a column."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2.functional import InterpolationMode, resize
from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor
from transformers.image_utils import SizeDict, pil_torch_interpolation_mapping
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as video_size

from vlmkit.base.errors import InputError
from vlmkit.config.schema import DataConfig
from vlmkit.data.batch import Patches, Segments
from vlmkit.data.conversation import Clip, SampleError, Video
from vlmkit.data.encoding.byte_tokenizer import byte_tokenizer, chat_template
from vlmkit.data.encoding.pixels import PixelRun, cut_up, palette_of
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, ImageGrid, VideoEncoder
from vlmkit.data.media.images import Size, capped, pad_strip, padded
from vlmkit.data.media.video import Sampling, load_frames
from vlmkit.data.paths import MAX_SAMPLED_FRAMES
from vlmkit.models.towers.qwen3_vl import Qwen3VLTower

_SPECIAL_TOKENS = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
VIDEO_MARKUP = "<|vision_start|><|video_pad|><|vision_end|>"


class Qwen3VLTaskEncoder(ChatTaskEncoder[Qwen3VLTower]):
    placeholder = feature_token = "<|image_pad|>"
    most_aspect: int = 200  # `smart_resize` refuses more.

    @classmethod
    def builtin_processor(cls, tower: Qwen3VLTower) -> Any:
        tokenizer = byte_tokenizer(
            [f"<|{name}|>" for name in _SPECIAL_TOKENS], eos_token="<|im_end|>", pad_token="<|endoftext|>"
        )
        template = chat_template(
            "", "<|im_start|>", "\n", "<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>\n", VIDEO_MARKUP
        )
        token_pixels = (tower.patch * tower.merge) ** 2
        settings = _patch_settings(tower) | {
            "size": {"shortest_edge": 4 * token_pixels, "longest_edge": 1024 * token_pixels},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        whole_video = {"shortest_edge": 4 * token_pixels, "longest_edge": 8192 * token_pixels}
        images, videos = Qwen2VLImageProcessor(**settings), Qwen3VLVideoProcessor(**settings | {"size": whole_video})
        return Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        images = self.processor.image_processor
        for name, expected in _patch_settings(self.tower).items():
            if getattr(images, name, None) != expected:
                raise InputError(
                    f"the processor's {name} is not the model's {expected}; choose another model.processor"
                )
        most = max_pixels or max(images.size["longest_edge"], min_pixels or 0)
        images.size = SizeDict(shortest_edge=min_pixels or min(images.size["shortest_edge"], most), longest_edge=most)
        self.cell = self.tower.patch * self.tower.merge

    def video_encoder(self) -> VideoEncoder | None:
        videos = getattr(self.processor, "video_processor", None)
        if any(getattr(videos, name, None) != value for name, value in _patch_settings(self.tower).items()):
            return None
        return Qwen3VLVideoEncoder(videos, self.token_id(Qwen3VLVideoEncoder.placeholder), self.data)

    def image_grid(self, size: Size, pixel_cap: int | None) -> ImageGrid:
        edges, side = self.processor.image_processor.size, self.cell
        size = padded(capped(size, pixel_cap), self.most_aspect)
        height, width = smart_resize(*size, side, edges["shortest_edge"], edges["longest_edge"])
        return height // side, width // side

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        return np.full(grid[0] * grid[1], self.feature_id)

    def cut_image(self, picture: Image.Image, grid: ImageGrid, pixel_cap: int | None) -> list[PixelRun]:
        """The processor's own resizing, without its copies into another order of channels."""
        frame = torch.from_numpy(np.array(pad_strip(picture, self.most_aspect))).unsqueeze(0).permute(0, 3, 1, 2)
        method = pil_torch_interpolation_mapping[self.processor.image_processor.resample]
        frame = resize(frame, [count * self.cell for count in grid], method, antialias=True)
        return [PixelRun(0, cut_up(frame, self.tower.patch, self.tower.merge), self.palette)]

    def image_patches(self, grid: ImageGrid) -> Patches:
        (rows, columns), merge = grid, self.tower.merge
        height, width = rows * merge, columns * merge
        row_major = torch.cartesian_prod(torch.arange(height), torch.arange(width))
        coordinates = row_major.view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(-1, 2)
        taps = _bilinear_taps(coordinates, torch.tensor([height, width]), self.tower.position_grid)
        return Patches(
            torch.empty(height * width, 0), coordinates, *taps, Segments.of([height * width]), rows * columns
        )

    def blank_image(self) -> Patches:
        return Patches.blank(self.tower.merge**2, values=self.tower.patch_values, taps=4)

    def positions(self, tokens: np.ndarray, grids: Sequence[ImageGrid]) -> np.ndarray:
        """An image's tokens count rows and columns from one position, and the text goes on after its longer side."""
        if self.form.position_axes == 1:  # Another family's decoder.
            return super().positions(tokens, grids)
        advance, offsets = np.ones(len(tokens), np.int64), np.zeros((len(tokens), 3), np.int64)
        slots = np.flatnonzero(np.isin(tokens, self.slot_ids))
        for rows, columns in grids:
            own, slots = np.split(slots, [rows * columns])
            offsets[own, 1:] = np.indices((rows, columns)).reshape(2, -1).T
            advance[own], advance[own[-1]] = 0, max(rows, columns)
        return (advance.cumsum() - advance)[:, None] + offsets


def _patch_settings(tower: Qwen3VLTower) -> dict[str, Any]:
    return {"patch_size": tower.patch, "merge_size": tower.merge, "temporal_patch_size": tower.frames_per_patch}


def _bilinear_taps(coordinates: torch.Tensor, size: torch.Tensor, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the four table rows around each patch and their weights, with the corners of grid and table aligned."""
    place = coordinates.float() * (side - 1) / (size - 1).clamp(min=1)
    before, fraction = place.floor().long(), place.frac()
    ends = torch.stack([before, (before + 1).clamp(max=side - 1)], dim=2)  # [patches, axis, 2]
    weights = torch.stack([1 - fraction, fraction], dim=2)
    rows = ends[:, 0, :, None] * side + ends[:, 1, None, :]
    return rows.flatten(1), (weights[:, 0, :, None] * weights[:, 1, None, :]).flatten(1)


class Qwen3VLVideoEncoder(VideoEncoder):
    """Each pair of frames is shown like an image, after its time in words."""

    placeholder = "<|video_pad|>"

    def __init__(self, processor: Any, token_id: int, data: DataConfig) -> None:
        """`processor` is transformers' video processor."""
        self.token_id, self._processor, self._palette = token_id, processor, palette_of(processor)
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
        caps = (self._frame_pixels, pixel_cap, clip.get("max_pixels"))
        most = min([most, *(cap * stills * self._pair for cap in caps if cap)])
        try:
            size = video_size(frames, clip["height"], clip["width"], self._pair, side, min(least, most), most)
        except ValueError as error:
            raise SampleError(f"the processor refuses its video: {error}; crop or pad it") from None
        return [(size[0] // side, size[1] // side)] * stills

    def expand(self, text: str, clips: Sequence[Clip]) -> str:
        pairs = (itertools.batched(clip["seconds"], self._pair) for clip in clips)
        texts = ("".join(f"<{(pair[0] + pair[-1]) / 2:.1f} seconds>{VIDEO_MARKUP}" for pair in each) for each in pairs)
        return re.sub(f"{re.escape(VIDEO_MARKUP)}|{re.escape(self.placeholder)}", lambda _: next(texts), text)

    def decode(self, video: Video, grid: ImageGrid) -> list[PixelRun]:
        """Each frame shrinks as it is decoded, where the processor would hold them all at full size."""
        size = [count * self._side for count in grid]
        frames = [
            resize(torch.from_numpy(frame).permute(2, 0, 1), size, InterpolationMode.BICUBIC, antialias=True)
            for frame in load_frames(video)
        ]
        frames += frames[-1:] * (-len(frames) % self._pair)
        patch, merge = self._processor.patch_size, self._processor.merge_size
        stills = (cut_up(torch.stack(pair), patch, merge) for pair in itertools.batched(frames, self._pair))
        return [PixelRun(number * len(still), still, self._palette) for number, still in enumerate(stills)]
