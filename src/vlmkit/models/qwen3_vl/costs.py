"""Qwen3-VL's tower attends within each whole image."""

from vlmkit.config.sections.data import DataConfig
from vlmkit.models.costs import ImageCosts


class Costs(ImageCosts):
    @property
    def patches_per_token(self) -> float:
        return self.architecture.tower.merge**2

    def span(self, image_tokens: float, data: DataConfig) -> float:
        patches = image_tokens * self.patches_per_token
        return min(patches, data.max_pixels / self.architecture.tower.patch**2) if data.max_pixels else patches
