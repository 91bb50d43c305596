"""Weights that lie somewhere other than in a live model, by the keys of the weight table."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch

from vlmkit.weights.adapters import Adapter
from vlmkit.weights.merging import merged

if TYPE_CHECKING:  # Planning reads this module, before Megatron may be imported.
    from vlmkit.weights.placement import Placed


class StoredWeights(ABC):
    @abstractmethod
    def read(self, key: str) -> torch.Tensor:
        """Return one whole tensor on the CPU, in our layout and as precise as it is stored. Needs no process group.

        It may be a view of a mapped file, so copy it to change it.
        """

    def load_into(self, parameters: "Iterable[Placed]") -> None:
        """Fill a rank's shards."""
        for placed in parameters:
            whole = self.read(placed.key)
            for block in placed.blocks:
                block.view(placed.local).copy_(whole[block.slices])


class JoinedWeights(StoredWeights):
    """Each key from a home of its own."""

    def __init__(self, homes: Mapping[str, StoredWeights]) -> None:
        self._homes = homes

    def read(self, key: str) -> torch.Tensor:
        return self._homes[key].read(key)

    def load_into(self, parameters: "Iterable[Placed]") -> None:
        shares: dict[StoredWeights, list[Placed]] = {}
        for placed in parameters:
            shares.setdefault(self._homes[placed.key], []).append(placed)
        for home, share in shares.items():
            home.load_into(share)


class MergedWeights(StoredWeights):
    """Base weights with their adapters added in. Those that have any come back in fp32."""

    def __init__(self, stored: StoredWeights, adapters: Iterable[Adapter], scale: float) -> None:
        self._stored, self._scale = stored, scale
        self._adapters: dict[str, list[Adapter]] = {}
        for adapter in adapters:
            self._adapters.setdefault(adapter.base.key, []).append(adapter)

    def read(self, key: str) -> torch.Tensor:
        read = self._stored.read
        updates = [(adapter, read(adapter.a.key), read(adapter.b.key)) for adapter in self._adapters.get(key, [])]
        return merged(read(key), updates, self._scale) if updates else read(key)
