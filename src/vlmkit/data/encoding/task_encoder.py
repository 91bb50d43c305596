"""The Energon task encoder that all families share. A family adds how its images become tokens and patches."""

import bisect
import functools
import hashlib
import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from megatron.energon import Cooker, TaskEncoder, stateless
from PIL import Image
from transformers import AutoProcessor

from vlmkit.base.errors import InputError
from vlmkit.config.objectives import CHATS
from vlmkit.config.schema import DataConfig
from vlmkit.data.batch import UNSUPERVISED, BatchForm, EncodedSample, PackedBatch, Patches, collate
from vlmkit.data.conversation import (
    Clip,
    Conversation,
    Media,
    SampleError,
    Video,
    first_turns,
    rejected_side,
    supervised_turns,
)
from vlmkit.data.encoding.chat import ChatTokenizer
from vlmkit.data.encoding.pairs import shared_pair
from vlmkit.data.encoding.pixels import PixelRun, palette_of, with_pixels
from vlmkit.data.encoding.visuals import Decoded, Prompt, Visual, key_of
from vlmkit.data.media.boxes import write_boxes
from vlmkit.data.media.images import Size, load_image, media_name, padded, upright_size
from vlmkit.data.media.video import Sampling, sampled

ImageGrid = tuple[int, int]  # Rows and columns, of tiles or of image tokens as the family counts.

_MOST_CHARACTERS_PER_TOKEN = 64  # Far above any real text's mean, so a longer text need not be tokenized.
_LEAST_PIXEL_CAP = 32 * 32
_OTHER_MODE = {
    True: "have reasoning, which this model does only if asked; ask with --thinking, or enable_thinking=True",
    False: "have no reasoning, which this model does unless told; ask with --no-thinking, or enable_thinking=False",
}
_NO_REASONING = (
    "have no reasoning, so this Thinking model will learn to leave its <think> block empty and answer at once; "
    "add reasoning, or tune an Instruct model"
)


@stateless
def cook_record(sample: dict[str, Any]) -> Conversation:
    return Conversation.of(**json.loads(sample["json"]))


class VideoEncoder(ABC):
    """What a family adds to take video. It shows a clip as stills, each of one or more frames and of one grid."""

    token_id: int  # What a still's features replace.
    placeholder: str
    sampling: Sampling

    @abstractmethod
    def stills(self, clip: Clip, pixel_cap: int | None) -> list[ImageGrid]: ...

    @abstractmethod
    def expand(self, text: str, clips: Sequence[Clip]) -> str:
        """Replace each video's placeholder in a rendered chat by its own text, with one placeholder for each still."""

    @abstractmethod
    def decode(self, video: Video, grid: ImageGrid) -> list[PixelRun]:
        """Return one run for each still."""

    @abstractmethod
    def settings(self) -> Any:
        """All that a video's length depends on, as JSON."""


class WithTower[Tower](Protocol):
    """An architecture, as a prompt format sees it."""

    title: ClassVar[str]

    @property
    def tower(self) -> Tower: ...


class ChatTaskEncoder[Tower](TaskEncoder):
    cookers = (Cooker(cook_record),)
    decoder = None  # Energon's own ignores EXIF rotation and unpickles .pkl files.

    placeholder: str  # What the chat template writes for an image.
    feature_token: str  # What the tower's features replace.
    cell: int  # The pixels along one row or column of a grid; set by `configure_images`.
    enlarged_pixels = 0  # The area up to which the processor scales small images, if it scales them all.
    wanted = CHATS  # What the job's objective needs of each sample.
    most_aspect: int | None = None  # The longest strip that the processor takes. One past it is padded.

    def __init__(self, architecture: WithTower[Tower], processor: Any, data: DataConfig, form: BatchForm) -> None:
        """`processor` is transformers'."""
        super().__init__()
        self.architecture, self.processor, self.data, self.form = architecture, processor, data, form
        self.tower = architecture.tower
        self.max_length = data.max_sample_length or data.seq_length
        template = processor.chat_template or processor.tokenizer.chat_template
        self.template: str = template.get("default", "") if isinstance(template, dict) else template
        if not self.template:
            raise InputError("the processor has no chat template; take an Instruct model's with model.processor")
        self.chat = ChatTokenizer(processor.tokenizer, self.template)
        self.feature_id, self._placeholder_id = self.token_id(self.feature_token), self.token_id(self.placeholder)
        self.configure_images(data.min_pixels, data.max_pixels)
        self.video = self.video_encoder()
        self.slot_ids = [self.feature_id, *([self.video.token_id] if self.video else [])]
        self._known_grid = functools.lru_cache(4096)(self.image_grid)
        self._known_tokens = functools.lru_cache(256)(self.image_tokens)
        self._known_features = functools.lru_cache(4096)(self._count_features)
        self._known_patches = functools.lru_cache(64)(self.image_patches)
        self._known_outline = functools.lru_cache(4096)(lambda grid: self._known_patches(grid).outline())
        self._decoded = weakref.WeakValueDictionary[str, Decoded]()
        self.palette = palette_of(processor.image_processor)

    @classmethod
    @abstractmethod
    def builtin_processor(cls, tower: Tower) -> Any:
        """Return a processor with a byte-level tokenizer in the family's chat format."""

    @classmethod
    def processor_for_images(cls, tower: Tower, folder: Path) -> Any:
        """Return a whole processor with the image settings of the tower's source. It will get another tokenizer."""
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    @abstractmethod
    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """Check the image processor against the architecture, and apply the size limits."""

    @abstractmethod
    def image_grid(self, size: Size, pixel_cap: int | None) -> ImageGrid:
        """`pixel_cap` is the area to which a sample's images are held, to meet `data.max_image_tokens`."""

    @abstractmethod
    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        """Return the ids that stand in for one placeholder."""

    @abstractmethod
    def image_patches(self, grid: ImageGrid) -> Patches:
        """Return where an image's patches lie. Their `pixels` have no columns yet."""

    @abstractmethod
    def cut_image(self, picture: Image.Image, grid: ImageGrid, pixel_cap: int | None) -> list[PixelRun]: ...

    @abstractmethod
    def blank_image(self) -> Patches:
        """Return the fewest empty patches that a rank's shard of the tower can work on."""

    def image_cost(self, grid: ImageGrid) -> int:
        """What an image counts for against `data.max_image_tokens`."""
        return self._known_features(grid)

    def _count_features(self, grid: ImageGrid) -> int:
        return int((self._known_tokens(grid) == self.feature_id).sum())

    def video_encoder(self) -> VideoEncoder | None:
        return None

    def positions(self, tokens: np.ndarray, grids: Sequence[ImageGrid]) -> np.ndarray:
        """`grids` has one entry for each image and each still of a video, in their order."""
        return np.arange(len(tokens))[:, None].repeat(self.form.position_axes, axis=1)

    def token_id(self, spelling: str) -> int:
        id_ = self.processor.tokenizer.backend_tokenizer.token_to_id(spelling)
        if id_ is None:
            raise InputError(f"the tokenizer has no {spelling} token; choose a model.processor of the model's family")
        return id_

    def fingerprint(self) -> str:
        """A digest of all that a fitted sample and its length depend on."""
        tokenizer = self.processor.tokenizer.backend_tokenizer.to_str()
        keys = [self.max_length, self.data.max_image_tokens, self.data.pixel_boxes]
        settings = [tokenizer, self.template, *self.media_settings(), keys, len(self.image_tokens((1, 1)))]
        return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()

    def media_settings(self) -> list[Any]:
        """Those of images and of video, as JSON."""
        images = self.processor.image_processor.to_dict()
        images.pop("processor_class", None)
        return [images, self.video and self.video.settings()]

    def fit(self, sample: Conversation) -> tuple[Conversation, int]:
        """Return the sample as it is trained on, and its length. Of media, this reads headers and time stamps.

        Boxes become text, frames are chosen, images shrink to their budget, and trailing turns that do not fit go.
        """
        if sample.rejected:
            return self._fit_pair(sample)
        fitted, length = self._fit(sample, may_cut=self.wanted.kind == "chats")
        if room := self.wanted.room:
            fitted.notes.append(f"count {room:,} more tokens, as room for the model's own answers")
        return fitted, length + room

    def _fit_pair(self, pair: Conversation) -> tuple[Conversation, int]:
        """A pair is never cut, which could leave its answers the same."""
        chosen, rejected = (self._fit(side, may_cut=False)[0] for side in (pair, rejected_side(pair)))
        fitted = replace(chosen, rejected=rejected.turns[-len(pair.rejected) :])
        if (length := len(self.outline_sample(fitted).tokens)) > self.max_length:
            raise self._too_long(fitted, length, "with both answers")
        return fitted, length

    def _fit(self, sample: Conversation, may_cut: bool) -> tuple[Conversation, int]:
        answers = supervised_turns(sample)
        whole, sizes = self._with_boxes_and_frames(sample)
        fitted, length = self._measured(whole, sizes, len(whole.turns))
        if may_cut and (length is None or length > self.max_length):
            ends = [place + 1 for place in answers]

            def too_long(end: int) -> bool:
                length = self._measured(whole, sizes, end)[1]
                return length is None or length > self.max_length

            fitted, length = self._measured(whole, sizes, ends[max(0, bisect.bisect(ends, False, key=too_long) - 1)])
            fitted.notes.append("lost trailing turns to fit data.seq_length")
        if length is None or length > self.max_length:
            raise self._too_long(fitted, length, "up to its first answer" if may_cut else "with an answer")
        return fitted, length

    def _too_long(self, sample: Conversation, length: int | None, how_far: str) -> SampleError:
        key = "data.max_sample_length" if self.data.max_sample_length else "data.seq_length"
        smaller = ", or lower data.max_pixels or data.max_image_tokens" if sample.images or sample.videos else ""
        takes = f"{length} tokens" if length else "too much text"
        return SampleError(f"is too long: {takes} {how_far}, more than {key}={self.max_length}; raise that{smaller}")

    def fit_prompt(self, sample: Conversation, end: int) -> Conversation:
        """As `fit`, where the model is to continue the first `end` turns. No turn is dropped to make room."""
        whole, sizes = self._with_boxes_and_frames(sample)
        prompt, length = self._measured(whole, sizes, end)
        if length is None or length >= self.max_length:
            smaller = ", or lower data.max_pixels or data.max_image_tokens" if prompt.images or prompt.videos else ""
            takes = f"{length} tokens" if length else "too much text"
            raise SampleError(f"is too long: {takes}, and the model's context is {self.max_length}; cut it{smaller}")
        return replace(whole, pixel_cap=prompt.pixel_cap)

    def encode_prompt(self, sample: Conversation, end: int, thinking: bool | None = None) -> Prompt:
        """Return a fitted sample's first `end` turns and the header of the answer to them. Nothing is supervised.

        Unless told, a model that can reason or not does as the sample's own answer does.
        """
        prompt, answered = first_turns(sample, end), sample.turns[: end + 1]
        if thinking is not None and not self.chat.has_switch:
            raise InputError("this model's chat template has no switch for reasoning; leave out --thinking")
        if thinking is None and len(answered) > end and "open" not in answered[-1]:
            thinking = self.chat.thinking(self.chat.render(answered, sample.tools), answered)
        ids = np.array(self.chat.ids(self._with_videos(self._render(prompt, True, thinking), prompt)))
        return self.with_pictures(self._with_media(prompt, ids, np.zeros(len(ids), bool)), prompt)

    def with_pictures(self, outline: EncodedSample, sample: Conversation) -> Prompt:
        return Prompt(**vars(outline), shown=tuple(map(self._decoded_once, self.visuals(sample))))

    def _decoded_once(self, visual: Visual) -> Decoded:
        if not (decoded := self._decoded.get(key := key_of(visual))):
            decoded = self._decoded[key] = Decoded(key, self.patches_of(visual), visual.decode())
        return decoded

    def reference(self, sample: Conversation, end: int) -> list[int]:
        """Return the tokens of the answer that follows a fitted sample's first `end` turns."""
        return self.chat.last_answer(sample.turns[: end + 1], sample.tools)

    @functools.cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        return frozenset(self.chat.closing_ids() | {self.processor.tokenizer.eos_token_id} - {None})

    @property
    def media_ids(self) -> set[int]:
        """The tokens that the model takes only with an image or a video."""
        return {*self.slot_ids, self._placeholder_id}

    @functools.cached_property
    def vocabulary(self) -> int:
        """A model's ids from this one on are padding."""
        return len(self.processor.tokenizer)

    def text_of(self, tokens: Sequence[int], special_tokens: bool = True) -> str:
        """Return an answer as its sample would have it."""
        shown = [token for token in tokens if special_tokens or token not in self.chat.hidden_ids]
        text = self.processor.tokenizer.backend_tokenizer.decode(shown, skip_special_tokens=False)
        return text.removeprefix(self.chat.gap)

    @stateless
    def encode_sample(self, sample: Conversation) -> EncodedSample:
        """Takes a sample that `fit` returned."""
        return self._loaded(self.outline_sample(sample), sample)

    def outline_sample(self, sample: Conversation) -> EncodedSample:
        """As `encode_sample`, but it opens no image or video, and gives only their outlines."""
        if sample.rejected:
            chosen, rejected = map(self.outline_sample, (replace(sample, rejected=[]), rejected_side(sample)))
            return shared_pair(chosen, rejected, self.media_ids)
        ids, supervised = self.chat.tokenize(self._with_videos(self._render(sample), sample), sample.turns)
        return self._with_media(sample, ids, supervised)

    def visuals(self, sample: Conversation) -> Iterator[Visual]:
        sizes: Iterable[Sequence[int]] = sample.sizes or map(upright_size, sample.images)
        images, videos, cap = zip(sample.images, sizes, strict=False), iter(sample.videos), sample.pixel_cap
        for part in (part for turn in sample.turns for part in turn["parts"] if not isinstance(part, str)):
            if part is None:
                image, size = next(images)
                grid = self._known_grid(tuple(size), cap)
                yield Visual([grid], False, functools.partial(self._decode_image, image, grid, cap), [image], cap)
            else:
                assert self.video, "fitting refuses video for a family that takes none"
                stills = self.video.stills((video := next(videos))["clip"], cap)
                media = video["source"] if isinstance(video["source"], list) else [video["source"]]
                yield Visual(stills, True, functools.partial(self.video.decode, video, stills[0]), media, video["clip"])

    def patches_of(self, visual: Visual) -> list[Patches]:
        return list(map(self._known_patches, visual.grids))

    def size_of(self, visual: Visual) -> tuple[int, int]:
        """Return its patches and its features."""
        outlines = list(map(self._known_outline, visual.grids))
        return sum(len(each.pixels) for each in outlines), sum(each.features for each in outlines)

    def _decode_image(self, image: Media, grid: ImageGrid, cap: int | None) -> list[PixelRun]:
        # Shrinking an image would change nothing where the processor enlarges it again.
        own_cap, processor_cap = (None, cap) if self.enlarged_pixels else (cap, None)
        least = grid[0] * self.cell, grid[1] * self.cell
        try:
            for enough in (least, None) if self.data.fast_decode else (None,):  # A smaller one may round otherwise.
                picture = load_image(image, own_cap, enough)
                if self._known_grid((picture.height, picture.width), processor_cap) == grid:
                    return self.cut_image(picture, grid, processor_cap)
        except ValueError as error:
            raise _refused(image, error) from None
        raise SampleError(
            f"the image {media_name(image)} has another size than when it was indexed; put it back, or for a new run "
            "touch the data file"
        )

    def _loaded(self, outline: EncodedSample, sample: Conversation) -> EncodedSample:
        images: list[Patches] = []
        for visual in self.visuals(sample):
            patches, runs = self.patches_of(visual), visual.decode()
            for number, each in enumerate(patches):
                own = [runs[number]._replace(first=0)] if visual.is_video else runs
                images.append(with_pixels(each, own, self.patch_values, torch.device("cpu")))
        return replace(outline, images=tuple(images))

    @functools.cached_property
    def patch_values(self) -> int:
        return self.blank_image().pixels.shape[1]

    def _with_media(self, sample: Conversation, ids: np.ndarray, supervised: np.ndarray) -> EncodedSample:
        """Put the tokens of the images and videos in place of the placeholders among `ids`."""
        grids: list[ImageGrid] = []
        expansions: list[np.ndarray] = []
        for visual in self.visuals(sample):
            grids += visual.grids
            if self.video and visual.is_video:
                expansions += [np.full(rows * columns, self.video.token_id) for rows, columns in visual.grids]
            else:
                expansions += map(self._known_tokens, visual.grids)

        is_place = np.isin(ids, [self._placeholder_id, *self.slot_ids[1:]])
        repeats = np.ones(len(ids), np.int64)
        repeats[is_place] = [len(expansion) for expansion in expansions]
        tokens = np.repeat(ids, repeats)
        if expansions:
            tokens[np.repeat(is_place, repeats)] = np.concatenate(expansions)
        labels = np.append(np.where(np.repeat(supervised, repeats), tokens, UNSUPERVISED)[1:], UNSUPERVISED)
        return EncodedSample(tokens, labels, self.positions(tokens, grids), tuple(map(self._known_outline, grids)))

    @stateless
    def batch(self, rows: Sequence[Sequence[EncodedSample]]) -> PackedBatch:
        return collate(rows, self.blank_sample(), self.slot_ids, self.form)

    def blank_sample(self) -> EncodedSample:
        nothing = np.empty(0, np.int64)
        return EncodedSample(nothing, nothing, self.positions(nothing, []), (self.blank_image(),))

    def _with_boxes_and_frames(self, sample: Conversation) -> tuple[Conversation, list[Size]]:
        """Return the sample with its boxes as text and its frames chosen, and its images' sizes."""
        if sample.videos and not self.video:
            raise SampleError(f"has a video, which this {self.architecture.title} processor cannot take; use images")
        sizes = [upright_size(image) for image in sample.images]
        turns, boxes = write_boxes(sample.turns, sizes, self.data.pixel_boxes, self.most_aspect)
        is_padded = any(padded(size, self.most_aspect) != size for size in sizes)
        notes = [*sample.notes, "have a long strip, padded with white for the processor"] if is_padded else sample.notes
        videos = [sampled(video, self.video.sampling) for video in sample.videos] if self.video else []
        stored = list(map(list, sizes))
        return replace(sample, turns=turns, videos=videos, boxes=boxes, notes=notes, sizes=stored), sizes

    def _measured(self, whole: Conversation, sizes: list[Size], end: int) -> tuple[Conversation, int | None]:
        """Return the first turns with their media, and their length, or None if it is far too long to be counted."""
        sample = first_turns(whole, end)
        turns = sample.turns
        characters = sum(len(part) for turn in turns for part in turn["parts"] if isinstance(part, str))
        if characters > _MOST_CHARACTERS_PER_TOKEN * self.max_length or end > self.max_length:
            return sample, None
        sample.pixel_cap = self._pixel_cap(sample, sizes)
        if sample.pixel_cap:
            sample.notes.append("had their images scaled down to meet data.max_image_tokens")
        text = self._render(sample)
        if not self.chat.keeps_answers_whole(text, turns, sample.tools):
            sample.notes.append("lose part of an answer, such as earlier reasoning, to the chat template")
        is_learnt = self.wanted.kind != "prompts"
        if is_learnt and self.chat.teaches_no_reasoning(turns):
            sample.notes.append(_NO_REASONING)
        if is_learnt and self.chat.teaches_reasoning_as_text(turns):
            sample.notes.append("have reasoning, which this model will learn as text, and not as a thought")
        if "open" not in turns[-1] and (thinking := self.chat.thinking(text, turns)) is not None:
            sample.notes.append(_OTHER_MODE[thinking])
        grids, stills = self._grids(sample, sizes, sample.pixel_cap)
        sample.image_tokens = [*map(self._known_features, grids), *(high * wide for high, wide in stills)]
        added = sum(len(self._known_tokens(grid)) - 1 for grid in grids) + sum(high * wide - 1 for high, wide in stills)
        return sample, self.chat.count(self._with_videos(text, sample)) + added

    def _grids(self, sample: Conversation, sizes: list[Size], cap: int | None) -> tuple[list[ImageGrid], ...]:
        """Return those of the images, and those of all the videos' stills."""
        grids, stills = [], []
        for image, size in zip(sample.images, sizes, strict=False):
            try:
                grids.append(self._known_grid(size, cap))
            except ValueError as error:
                raise _refused(image, error) from None
        for video in sample.videos:
            assert self.video
            stills += self.video.stills(video["clip"], cap)
        return grids, stills

    def _pixel_cap(self, sample: Conversation, sizes: list[Size]) -> int | None:
        """Return the size to which the larger images must shrink for all to meet the budget, or None if they do."""

        def cost(cap: int | None) -> int:
            grids, stills = self._grids(sample, sizes, cap)
            return sum(map(self.image_cost, grids)) + sum(rows * columns for rows, columns in stills)

        budget = self.data.max_image_tokens
        if not budget or cost(None) <= budget:
            return None
        if (least := cost(_LEAST_PIXEL_CAP)) > budget:
            fewer_frames = ", or lower data.video_max_frames" if sample.videos else ""
            raise SampleError(
                f"takes {least} image tokens at the smallest size, more than data.max_image_tokens={budget}; "
                f"raise that{fewer_frames}"
            )
        frames = [(video["clip"]["height"], video["clip"]["width"]) for video in sample.videos]
        fits, too_large = _LEAST_PIXEL_CAP, max(self.enlarged_pixels, *(high * wide for high, wide in sizes + frames))
        while too_large > fits * 1.02:
            middle = round((fits * too_large) ** 0.5)
            fits, too_large = (middle, too_large) if cost(middle) <= budget else (fits, middle)
        return fits

    def _render(self, sample: Conversation, generation_prompt: bool = False, thinking: bool | None = None) -> str:
        text = self.chat.render(sample.turns, sample.tools, generation_prompt, thinking)
        expected = [("image", self.placeholder, len(sample.images))]
        expected += [("video", self.video.placeholder, len(sample.videos))] if self.video else []
        for kind, placeholder, count in expected:
            if text.count(placeholder) != count:
                raise SampleError(
                    f"the chat template wrote {text.count(placeholder)} {kind} placeholders for {count} {kind}s; "
                    "choose a vision model's template with model.processor"
                )
        return text

    def _with_videos(self, text: str, sample: Conversation) -> str:
        """Before tokenizing, since a time stamp can share a token with the text before it."""
        clips = [video["clip"] for video in sample.videos]
        return self.video.expand(text, clips) if self.video and clips else text


def _refused(image: Media, error: ValueError) -> SampleError:
    return SampleError(f"the processor refuses the image {media_name(image)}: {error}; crop or pad it")
