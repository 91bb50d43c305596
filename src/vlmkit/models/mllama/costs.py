"""In Llama 3.2 Vision an image is one token, and always as many tiles. Its padding tiles are work like the others."""

from typing import Any

from vlmkit.config.sections.data import DataConfig
from vlmkit.models.costs import ImageCosts, ImageWork, pairs_within

TILE_MULTIPLE = 8


class Costs(ImageCosts):
    @property
    def patches_per_token(self) -> float:
        tokens = self.architecture.tile_tokens
        return self.architecture.tiles * (tokens + -tokens % TILE_MULTIPLE)

    def span(self, image_tokens: float, data: DataConfig) -> float:
        return self.patches_per_token

    def usual_share(self, sample_tokens: int) -> float:
        return 1 / sample_tokens

    def of_sample(self, tokens: float, image_tokens: float, data: DataConfig) -> ImageWork:
        """Each image fills all its tiles, which are the keys of both its segments and of two spans of text."""
        each = self.patches_per_token
        patches = image_tokens * each
        return ImageWork(patches, patches, patches * each, 2 * patches, tokens * min(each, patches), 2 * patches)

    def of_batch(self, batch: Any) -> ImageWork:
        patches = round(batch.images.features * self.patches_per_token)
        return ImageWork(
            patches=patches,
            features=patches,
            tower_pairs=pairs_within(patches, batch.images.segments.lengths, batch.tower_keys.lengths),
            tower_keys=sum(batch.tower_keys.lengths),
            cross_pairs=pairs_within(batch.token_count, batch.cross_queries.lengths, batch.cross_keys.lengths),
            cross_keys=sum(batch.cross_keys.lengths),
        )
