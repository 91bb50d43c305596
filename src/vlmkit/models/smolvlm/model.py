"""SmolVLM."""

import torch

from vlmkit.data.batch import Patches
from vlmkit.models.smolvlm.config import SmolVLMArchitecture
from vlmkit.models.smolvlm.vision import SiglipTower
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.settings import BuildOptions


class SmolVLMModel(VisionLanguageModel):
    projector: torch.nn.Linear

    def build_vision(
        self, architecture: SmolVLMArchitecture, options: BuildOptions
    ) -> tuple[SiglipTower, torch.nn.Linear]:
        shape = architecture.tower
        tower = SiglipTower(shape, architecture.grid**2, options)
        widths = shape.hidden * shape.merge**2, architecture.decoder.hidden
        return tower, torch.nn.Linear(*widths, bias=False, dtype=options.dtype)

    def image_features(self, images: Patches) -> torch.Tensor:
        """The task encoder has put each block's patches next to each other, so the pixel shuffle is a reshape."""
        patches = self.vision_model(images)
        return self.projector(patches.reshape(-1, self.projector.in_features)).unsqueeze(1)
