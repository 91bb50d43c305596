"""The model whose image features stay beside the text, for gated cross-attention layers to read."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from vlmkit.data.batch import CrossBatch, PackedBatch
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.attention import CrossView, Windows
from vlmkit.parallel.sequence import decoder_shards, take, to_decoder_shards


class CrossAttendingModel(VisionLanguageModel):
    """Its batches are `CrossBatch`es."""

    def embed(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        features = to_decoder_shards(self.image_features(batch), self.grid) if self._reads_images(batch) else None
        return self.language_model.embed(batch), features

    def features_from(self, layer: int, batch: Any) -> tuple[int, int]:
        rows = len(batch.images.pixels) // self.grid.layout.sequence_shards * len(decoder_shards(self.grid))
        return rows, int(self._reads_images(batch) and layer <= max(self.language_model.shape.cross_layers))

    def cross_view(self, batch: Any) -> CrossView:
        own = take(batch.cross_gates, decoder_shards(self.grid), self.grid)
        attends, transforms = own[:, :, None, None].unbind(1)
        return CrossView(Windows(batch.cross_queries, batch.cross_keys, batch.cross_key_index), attends, transforms)

    def continuing(self, prompts: Any, ends: torch.Tensor, step: PackedBatch) -> CrossBatch:
        """A new token sees what its prompt's last one saw."""
        gates = F.pad(prompts.cross_gates[ends], (0, 0, 0, len(step.tokens) - len(ends)))
        return replace(prompts, **vars(step), cross_gates=gates)

    def _reads_images(self, batch: CrossBatch) -> bool:
        return len(batch.image_slots) > 0 or self.keeps_step()
