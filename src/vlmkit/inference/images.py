"""The features of prompts' images. Each is encoded once, or not at all if the feature cache has it."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import torch

from vlmkit.data.batch import PackedBatch
from vlmkit.data.encoding.pixels import with_pixels
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.encoding.visuals import Decoded
from vlmkit.data.feature_store import FeatureStore
from vlmkit.data.tower_input import images_alone
from vlmkit.engine.feature_rows import on_all, rows_of, with_rows
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.layers import trains
from vlmkit.parallel.sequence import gather_shards, own_shard

_KEPT_BYTES = 1 << 29  # Of the host's memory, beyond which the features that were used longest ago go.


class PromptImages:
    """It holds for one set of weights. The ranks that share a micro-batch keep the same images."""

    def __init__(self, model: VisionLanguageModel, encoder: ChatTaskEncoder, store: FeatureStore | None) -> None:
        self._model, self._encoder, self._store = model, encoder, store
        self._projects_later = model.pre_process and trains(model.projector) and not trains(model.vision_model)
        self._kept: OrderedDict[str, torch.Tensor] = OrderedDict()
        self._bytes = 0

    def into(self, batch: PackedBatch, shown: Sequence[Decoded]) -> PackedBatch:
        """Return an outline with the features of its images, which only the first stage needs."""
        if not (shown and self._model.pre_process):
            return batch
        self._read(self._lacking(shown))
        self._encode(self._lacking(shown))
        rows = torch.cat([self._kept[each.key] for each in shown]).to(self._model.grid.device, non_blocking=True)
        for each in shown:
            self._kept.move_to_end(each.key)
        while self._bytes > _KEPT_BYTES and len(self._kept) > len(shown):
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return with_rows(batch, rows, self._model, self._projects_later)

    def _lacking(self, shown: Sequence[Decoded]) -> list[Decoded]:
        return list({each.key: each for each in shown if each.key not in self._kept}.values())

    def _read(self, images: Sequence[Decoded]) -> None:
        if self._store and images:
            self._store.wait()
            found = [(each.key, self._store.read(each.key)) for each in images]
            for key, rows in itertools.compress(
                found, on_all([rows is not None for _, rows in found], self._model.grid)
            ):
                assert rows is not None
                self._keep(key, rows)

    def _encode(self, images: Sequence[Decoded]) -> None:
        if not images:
            return
        model, device = self._model, self._model.grid.device
        output = model.vision_model(all_pixels(self._encoder, images, device).to(device))
        rows = gather_shards(rows_of(output, model, self._encoder.tower, self._projects_later), model.grid)
        by_patch = bool(model.language_model.shape.cross_layers)
        sizes = [sum(len(part.pixels) if by_patch else part.features for part in each.patches) for each in images]
        for each, own in zip(images, rows[: sum(sizes)].split(sizes), strict=True):
            self._keep(each.key, own.to("cpu", copy=True))
        if self._store and own_shard(model.grid).start == 0:
            self._store.write({each.key: self._kept[each.key] for each in images})

    def _keep(self, key: str, rows: torch.Tensor) -> None:
        self._kept[key] = rows
        self._bytes += rows.nbytes


def all_pixels(encoder: ChatTaskEncoder, images: Sequence[Decoded], device: torch.device) -> PackedBatch:
    """Return a batch for the tower, with its images on the device."""
    batch = images_alone(encoder, [each.patches for each in images])
    starts = itertools.accumulate((sum(len(part.pixels) for part in each.patches) for each in images), initial=0)
    runs = [run.moved(start) for each, start in zip(images, starts, strict=False) for run in each.runs]
    return replace(batch, images=with_pixels(batch.images, runs, encoder.patch_values, device))
