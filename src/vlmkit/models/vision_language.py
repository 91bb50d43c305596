"""The model that all families share: encode, project, merge, decode. One instance is one pipeline chunk."""

import pkgutil

import torch
import torch.nn.functional as F
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig

from vlmkit.base.errors import RunError
from vlmkit.data.batch import CrossBatch, PackedBatch
from vlmkit.models.architecture import Architecture
from vlmkit.nn.attention import CrossView, Windows
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.decoder import LanguageModel
from vlmkit.nn.layers import trains
from vlmkit.nn.loss import Head
from vlmkit.parallel.groups import place_in_tower
from vlmkit.parallel.sequence import Shape, decoder_shards, gather_for_decoder, take, to_decoder_shards


class VisionLanguageModel(MegatronModule):
    model_type = ModelType.encoder_or_decoder

    def __init__(
        self, config: TransformerConfig, architecture: Architecture, options: BuildOptions, chunk: int
    ) -> None:
        super().__init__(config)
        self.grid = options.grid
        if chunk == 0:
            self.vision_model = pkgutil.resolve_name(architecture.tower.module)(architecture.tower, options)
            self.projector = architecture.projector.build(options)
            place_in_tower(self, self.grid)
        self.language_model = LanguageModel(config, architecture.decoder, options, chunk)
        self.received: torch.Tensor | None = None
        # The names under which Megatron's schedules look these up.
        self.pre_process, self.post_process = self.language_model.is_first, self.language_model.is_last
        self.vp_stage = self.language_model.vp_stage
        self.share_embeddings_and_output_weights = architecture.decoder.tied

    def image_features(self, batch: PackedBatch) -> torch.Tensor:
        """Return this rank's equal share of the images' features, as [features, 1 + DeepStack levels, hidden]."""
        return self.projected(self.vision_model(batch)) if batch.images.encoded is None else batch.images.encoded

    def projected(self, tower_output: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
        return self.projector(tower_output).unflatten(1, (-1, self.language_model.shape.hidden))

    def forward(self, batch: PackedBatch) -> Head | torch.Tensor:
        """Return the head for an objective to score, or logits without labels. An earlier chunk returns its message."""
        hidden = self.decode(batch)
        if not self.post_process:
            return hidden
        if batch.labels is None:
            return self.language_model.logits(hidden, batch)
        return self.language_model.head(hidden, batch, batch.labels)

    def decode(self, batch: PackedBatch) -> torch.Tensor:
        """Return the final hidden states, or this chunk's message to the next."""
        if len(batch.image_slots) != batch.images.features:
            counts = len(batch.image_slots), batch.images.features
            raise RunError("the text has {} image tokens but the images give {} features".format(*counts))
        hidden, features = self.embed(batch) if self.pre_process else self._unpack(batch)
        hidden = self.language_model(hidden, features, batch, self.cross_view(batch))
        return hidden if self.post_process else self._pack(hidden, features, batch)

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the text with image features in its image slots, and the features that decoder layers take."""
        slots, shards = batch.image_slots, decoder_shards(self.grid)
        if not len(slots) and not (self.keeps_step() and (trains(self.vision_model) or trains(self.projector))):
            return self.language_model.embed(batch), None
        features = gather_for_decoder(self.image_features(batch), self.grid)[slots.span(shards)]
        hidden = self.language_model.embed(batch).index_copy(0, slots.rows(shards), features[:, :1])
        return hidden, features[:, 1:] if features.shape[1] > 1 else None

    def features_from(self, layer: int, batch: PackedBatch) -> tuple[int, int]:
        """Return the rows and levels of this rank's features that this layer and later ones take."""
        span = batch.image_slots.span(decoder_shards(self.grid))
        return span.stop - span.start, max(0, self.language_model.shape.deepstack_levels - layer)

    def cross_view(self, batch: PackedBatch) -> CrossView | None:
        return None

    def keeps_step(self) -> bool:
        """Other ranks' collectives wait for our backward pass, so a few blank patches stand in for missing images."""
        return self.grid.layout.world > 1 and torch.is_grad_enabled()

    def message_shape(self, batch: PackedBatch, chunk: int) -> Shape:
        """A pipeline message is the hidden states, then the features that `chunk` and later ones take."""
        layout = self.grid.layout
        rows, levels = self.features_from(layout.layers_of(chunk).start, batch)
        tokens = batch.image_slots.shard_length * len(decoder_shards(self.grid))
        shape = self.language_model.shape
        return tokens + rows * levels, 1, shape.hidden + shape.carried_width(layout.layers_of(chunk).start, layout)

    def _pack(self, hidden: torch.Tensor, features: torch.Tensor | None, batch: PackedBatch) -> torch.Tensor:
        _, levels = self.features_from(self.language_model.layers.stop, batch)
        if features is None or not levels:
            return hidden
        return torch.cat([hidden, features[:, -levels:].flatten(0, 1).unsqueeze(1)])

    def _unpack(self, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        message, self.received = self.received, None
        assert message is not None, "the schedule calls set_input_tensor first"
        rows, levels = self.features_from(self.language_model.layers.start, batch)
        if not rows * levels:
            return message, None
        hidden, features = message.split([len(message) - rows * levels, rows * levels])
        return hidden, features.view(rows, levels, -1)

    def set_input_tensor(self, received: list[torch.Tensor | None]) -> None:
        (self.received,) = received

    def shared_embedding_or_output_weight(self) -> torch.Tensor:
        return self.language_model.tied_weight()


class CrossAttendingModel(VisionLanguageModel):
    """Its image features stay beside the text, for gated cross-attention layers."""

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        features = to_decoder_shards(self.image_features(batch), self.grid) if self._reads_images(batch) else None
        return self.language_model.embed(batch), features

    def features_from(self, layer: int, batch: PackedBatch) -> tuple[int, int]:
        rows = len(batch.images.pixels) // self.grid.layout.sequence_shards * len(decoder_shards(self.grid))
        return rows, int(self._reads_images(batch) and layer <= max(self.language_model.shape.cross_layers))

    def cross_view(self, batch: PackedBatch) -> CrossView:
        windows, cache = None, self.language_model.cache
        if isinstance(batch, CrossBatch):
            windows, gates = Windows(batch.cross_queries, batch.cross_keys, batch.cross_key_index), batch.cross_gates
            if cache:
                cache.state(self, (2,), torch.bool).copy_(gates[batch.supervised.index])
        else:  # A generated token sees what its prompt's last one saw.
            assert cache
            gates = F.pad(cache.state(self, (2,), torch.bool), (0, 0, 0, len(batch.tokens) - len(cache.active)))
        return CrossView(windows, *take(gates, decoder_shards(self.grid), self.grid)[:, :, None, None].unbind(1))

    def _reads_images(self, batch: PackedBatch) -> bool:
        return len(batch.image_slots) > 0 or self.keeps_step()
