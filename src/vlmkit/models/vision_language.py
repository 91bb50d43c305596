"""The model that all families share: encode, project, merge, decode, loss. One instance is one pipeline chunk."""

from abc import abstractmethod
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig

from vlmkit.data.batch import PackedBatch, Patches
from vlmkit.errors import RunError
from vlmkit.nn.decoder import LanguageModel
from vlmkit.nn.layers import trains
from vlmkit.nn.loss import Loss
from vlmkit.nn.settings import BuildOptions
from vlmkit.parallel.pipeline import Shape
from vlmkit.parallel.replicas import place_in_tower
from vlmkit.parallel.sequence import decoder_shards, gather_for_decoder


class VisionLanguageModel(MegatronModule):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: TransformerConfig, architecture: Any, options: BuildOptions, chunk: int) -> None:
        super().__init__(config)
        self.grid = options.grid
        if chunk == 0:
            self.vision_model, self.projector = self.build_vision(architecture, options)
            place_in_tower(self, self.grid)
        self.language_model = LanguageModel(config, architecture.decoder, options, chunk)
        self.received: torch.Tensor | None = None
        # The names under which Megatron's schedules look these up.
        self.pre_process, self.post_process = self.language_model.is_first, self.language_model.is_last
        self.vp_stage = self.language_model.vp_stage
        self.share_embeddings_and_output_weights = architecture.decoder.tied

    @abstractmethod
    def build_vision(self, architecture: Any, options: BuildOptions) -> tuple[torch.nn.Module, torch.nn.Module]:
        """Return the tower and the projector."""

    @abstractmethod
    def image_features(self, images: Patches) -> torch.Tensor:
        """Return this rank's equal share of the image tokens, as [tokens, 1 + DeepStack levels, hidden]."""

    def forward(self, batch: PackedBatch) -> Loss | torch.Tensor:
        """Return the loss with labels and logits without. A chunk that is not the last returns its message."""
        hidden, deepstack = self._merged_embeddings(batch) if self.pre_process else self._unpack(batch)
        hidden = self.language_model(hidden, deepstack, batch)
        if not self.post_process:
            return self._pack(hidden, deepstack)
        if batch.labels is None:
            return self.language_model.logits(hidden, batch)
        return self.language_model.loss(hidden, batch, batch.labels)

    def _merged_embeddings(self, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        slots, shards = batch.image_slots, decoder_shards(self.grid)
        if len(slots) != batch.images.features:
            raise RunError(
                f"the text has {len(slots)} image tokens but the images give {batch.images.features} features"
            )
        if not len(slots) and not self._must_keep_step():
            return self.language_model.embed(batch), None
        features = gather_for_decoder(self.image_features(batch.images), self.grid)[slots.span(shards)]
        hidden = self.language_model.embed(batch).index_copy(0, slots.rows(shards), features[:, :1])
        return hidden, features[:, 1:] if features.shape[1] > 1 else None

    def _must_keep_step(self) -> bool:
        """Other ranks' collectives wait for our backward pass, so a few blank patches stand in for missing images."""
        shared = self.grid.layout.world > 1 and torch.is_grad_enabled()
        return shared and (trains(self.vision_model) or trains(self.projector))

    def message_shape(self, batch: PackedBatch, chunk: int) -> Shape:
        """A pipeline message is the hidden states, then the DeepStack levels that `chunk` and later ones need."""
        decoder, slots, shards = self.language_model.shape, batch.image_slots, decoder_shards(self.grid)
        levels = max(0, decoder.deepstack_levels - self.grid.layout.layers_of(chunk).start)
        span = slots.span(shards)
        return slots.shard_length * len(shards) + levels * (span.stop - span.start), 1, decoder.hidden

    def _pack(self, hidden: torch.Tensor, deepstack: torch.Tensor | None) -> torch.Tensor:
        later = [] if deepstack is None else deepstack[:, len(self.language_model.layers) :].unbind(1)
        return torch.cat([hidden, *(level.unsqueeze(1) for level in later)]) if later else hidden

    def _unpack(self, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        message, self.received = self.received, None
        assert message is not None, "the schedule calls set_input_tensor first"
        length = batch.image_slots.shard_length * len(decoder_shards(self.grid))
        if len(message) == length:
            return message, None
        levels = self.language_model.shape.deepstack_levels - self.language_model.layers.start
        return message[:length], message[length:].view(levels, -1, message.shape[2]).transpose(0, 1)

    def set_input_tensor(self, received: list[torch.Tensor | None]) -> None:
        (self.received,) = received

    def shared_embedding_or_output_weight(self) -> torch.Tensor:
        return self.language_model.tied_weight()
