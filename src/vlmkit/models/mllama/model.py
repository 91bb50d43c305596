"""Llama 3.2 Vision: image features stay beside the text, and gated cross-attention layers read them."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from vlmkit.data.batch import PackedBatch
from vlmkit.models.mllama.config import MllamaArchitecture
from vlmkit.models.mllama.inputs import MllamaBatch
from vlmkit.models.mllama.vision import MllamaTower
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.context import CrossView, Windows
from vlmkit.nn.settings import BuildOptions
from vlmkit.parallel.sequence import decoder_shards, take, to_decoder_shards


class MllamaModel(VisionLanguageModel):
    def build_vision(
        self, architecture: MllamaArchitecture, options: BuildOptions
    ) -> tuple[MllamaTower, torch.nn.Linear]:
        widths = architecture.feature_width, architecture.decoder.hidden
        return MllamaTower(architecture, options), torch.nn.Linear(*widths, dtype=options.dtype)

    def image_features(self, images: MllamaBatch) -> torch.Tensor:
        return self.projector(self.vision_model(images)).unsqueeze(1)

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

    def continuing(self, prompts: Any, ends: torch.Tensor, step: PackedBatch) -> MllamaBatch:
        """A new token sees what its prompt's last one saw."""
        gates = F.pad(prompts.cross_gates[ends], (0, 0, 0, len(step.tokens) - len(ends)))
        return replace(prompts, **vars(step), cross_gates=gates)

    def _reads_images(self, batch: MllamaBatch) -> bool:
        return len(batch.image_slots) > 0 or self.keeps_step()
