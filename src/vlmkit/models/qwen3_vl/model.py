"""Qwen3-VL."""

import torch

from vlmkit.data.batch import Patches
from vlmkit.models.qwen3_vl.config import Qwen3VLArchitecture
from vlmkit.models.qwen3_vl.vision import Qwen3VLProjector, Qwen3VLTower
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.settings import BuildOptions


class Qwen3VLModel(VisionLanguageModel):
    def build_vision(
        self, architecture: Qwen3VLArchitecture, options: BuildOptions
    ) -> tuple[Qwen3VLTower, Qwen3VLProjector]:
        tower = Qwen3VLTower(architecture, options)
        return tower, Qwen3VLProjector(tower.config, architecture, options)

    def image_features(self, images: Patches) -> torch.Tensor:
        return self.projector(self.vision_model(images))
