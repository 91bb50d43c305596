"""Llama 4 Omni."""

import torch

from vlmkit.data.batch import Patches
from vlmkit.models.llama4.config import Llama4Architecture
from vlmkit.models.llama4.vision import Llama4Tower
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.settings import BuildOptions


class Llama4OmniModel(VisionLanguageModel):
    def build_vision(
        self, architecture: Llama4Architecture, options: BuildOptions
    ) -> tuple[Llama4Tower, torch.nn.Linear]:
        widths = architecture.adapter_width, architecture.decoder.hidden
        return Llama4Tower(architecture, options), torch.nn.Linear(*widths, bias=False, dtype=options.dtype)

    def image_features(self, images: Patches) -> torch.Tensor:
        return self.projector(self.vision_model(images)).unsqueeze(1)
