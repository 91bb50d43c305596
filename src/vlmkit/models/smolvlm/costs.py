"""SmolVLM's tower attends within each tile."""

from vlmkit.config.sections.data import DataConfig
from vlmkit.models.costs import ImageCosts


class Costs(ImageCosts):
    @property
    def patches_per_token(self) -> float:
        return self.architecture.tower.merge**2

    def span(self, image_tokens: float, data: DataConfig) -> float:
        return self.architecture.grid**2
