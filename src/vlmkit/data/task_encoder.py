"""The Energon task encoder that all families share. A family adds how its images become tokens and patches."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from megatron.energon import Cooker, TaskEncoder, stateless
from PIL import Image

from vlmkit.config.sections.data import DataConfig
from vlmkit.data.batch import UNSUPERVISED, EncodedSample, PackedBatch, Patches
from vlmkit.data.chat import ChatTokenizer
from vlmkit.data.collate import BatchForm, collate
from vlmkit.data.conversation import Conversation, SampleError, Turn, conversation
from vlmkit.data.images import load_image, upright_size
from vlmkit.errors import InputError

ImageGrid = tuple[int, int]  # Rows and columns, of tiles or of image tokens as the family counts.


@stateless
def cook_record(sample: dict[str, Any]) -> Conversation:
    return conversation(**json.loads(sample["json"]))


class ChatTaskEncoder(TaskEncoder):
    cookers = (Cooker(cook_record),)
    decoder = None  # Energon's own ignores EXIF rotation and unpickles .pkl files.

    placeholder: str  # What the chat template writes for an image.
    feature_token: str  # What the tower's features replace.

    def __init__(self, architecture: Any, processor: Any, data: DataConfig, form: BatchForm) -> None:
        """`architecture` is the family's own, and `processor` a transformers processor."""
        super().__init__()
        self.architecture, self.processor, self.form = architecture, processor, form
        self.max_length = data.max_sample_length or data.seq_length
        self._limit_key = "data.max_sample_length" if data.max_sample_length else "data.seq_length"
        template = processor.chat_template or processor.tokenizer.chat_template
        self._template = template.get("default") if isinstance(template, dict) else template
        if not self._template:
            raise InputError("the processor has no chat template; take an Instruct model's with model.processor")
        if (size := len(processor.tokenizer)) > architecture.decoder.vocab:
            raise InputError(
                f"the tokenizer has {size} tokens but the model's vocabulary has {architecture.decoder.vocab}; "
                f"set model.overrides.text_config.vocab_size, or choose another model.processor"
            )
        self._chat = ChatTokenizer(processor.tokenizer, self._template)
        self.feature_id, self._placeholder_id = self.token_id(self.feature_token), self.token_id(self.placeholder)
        self.configure_images(data.min_pixels, data.max_pixels)

    @classmethod
    @abstractmethod
    def builtin_processor(cls, architecture: Any) -> Any:
        """Return a processor with a byte-level tokenizer in the family's chat format."""

    @abstractmethod
    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """Check the image processor against the architecture, and apply the size limits."""

    @abstractmethod
    def image_grid(self, height: int, width: int) -> ImageGrid: ...

    @abstractmethod
    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        """Return the ids that stand in for one placeholder."""

    @abstractmethod
    def encode_image(self, image: Image.Image) -> tuple[Patches, ImageGrid]: ...

    @abstractmethod
    def blank_image(self) -> Patches:
        """Return the fewest empty patches that a rank's shard of the tower can work on."""

    def positions(self, tokens: np.ndarray, grids: Sequence[ImageGrid]) -> np.ndarray:
        return np.arange(len(tokens))[:, None]

    def token_id(self, spelling: str) -> int:
        id_ = self.processor.tokenizer.backend_tokenizer.token_to_id(spelling)
        if id_ is None:
            raise InputError(f"the tokenizer has no {spelling} token; choose a model.processor of the model's family")
        return id_

    def fingerprint(self) -> str:
        """A digest of all that a sample's length depends on."""
        tokenizer = self.processor.tokenizer.backend_tokenizer.to_str()
        images = self.processor.image_processor.to_dict()
        images.pop("processor_class", None)
        settings = [tokenizer, self._template, images, self.max_length, len(self.image_tokens((1, 1)))]
        return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()

    def fit(self, sample: Conversation) -> tuple[Conversation, int]:
        """Return the sample less the trailing turns that do not fit, and its length. Reads only image headers."""
        grids = [self._checked_grid(path) for path in sample.images]
        answers = [index for index, turn in enumerate(sample.turns) if turn["role"] == "assistant"]
        if not answers:
            raise SampleError("has no assistant turn, so nothing is supervised; add the answer")
        if not all(any(part and part.strip() for part in sample.turns[index]["parts"]) for index in answers):
            raise SampleError("has an empty assistant turn, so nothing is supervised there; add the answer")
        for end in sorted({len(sample.turns), *(index + 1 for index in answers)}, reverse=True):
            turns = sample.turns[:end]
            kept = sum(turn["parts"].count(None) for turn in turns)
            length = len(self._tokens(turns, grids[:kept])[0])
            if length <= self.max_length:
                return replace(sample, turns=turns, images=sample.images[:kept]), length
        smaller_images = ", or lower data.max_pixels" if grids else ""
        raise SampleError(
            f"takes {length} tokens up to its first answer, more than {self._limit_key}={self.max_length}; "
            f"raise that{smaller_images}"
        )

    @stateless
    def encode_sample(self, sample: Conversation) -> EncodedSample:
        encoded = [self.encode_image(load_image(path)) for path in sample.images]
        grids = [grid for _, grid in encoded]
        tokens, supervised = self._tokens(sample.turns, grids)
        if len(tokens) > self.max_length:
            raise SampleError("is longer than when it was indexed, as an image changed; touch the file to index again")
        labels = np.append(np.where(supervised, tokens, UNSUPERVISED)[1:], UNSUPERVISED)
        return EncodedSample(tokens, labels, self.positions(tokens, grids), tuple(image for image, _ in encoded))

    @stateless
    def batch(self, rows: Sequence[Sequence[EncodedSample]]) -> PackedBatch:
        nothing = np.empty(0, np.int64)
        blank = EncodedSample(nothing, nothing, self.positions(nothing, []), (self.blank_image(),))
        return collate(rows, blank, self.feature_id, self.form)

    def _checked_grid(self, path: str) -> ImageGrid:
        try:
            return self.image_grid(*upright_size(path))
        except ValueError as error:
            raise SampleError(f"the processor refuses the image {path}: {error}; crop or pad it") from None

    def _tokens(self, turns: list[Turn], grids: Sequence[ImageGrid]) -> tuple[np.ndarray, np.ndarray]:
        ids, supervised = self._chat.tokenize(turns)
        places = np.flatnonzero(ids == self._placeholder_id)
        if len(places) != len(grids):
            raise SampleError(
                f"the chat template wrote {len(places)} image placeholders for {len(grids)} images; "
                "choose a vision model's template with model.processor"
            )
        expansions = [self.image_tokens(grid) for grid in grids]
        repeats = np.ones(len(ids), np.int64)
        repeats[places] = [len(expansion) for expansion in expansions]
        tokens = np.repeat(ids, repeats)
        if expansions:
            tokens[tokens == self._placeholder_id] = np.concatenate(expansions)
        return tokens, np.repeat(supervised, repeats)
