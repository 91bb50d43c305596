"""Weights that lie somewhere other than in a live model, by the keys of the weight table."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from vlmkit.config.schema import PeftConfig
from vlmkit.weights.table import Adapter, Interleaved, Qkv, pieces

if TYPE_CHECKING:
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
            if four_bit := vars(placed.local).get("four_bit"):
                four_bit.load(self.read(placed.key))
            else:
                shares.setdefault(self._homes[placed.key], []).append(placed)
        for home, share in shares.items():
            home.load_into(share)


class MergedWeights(StoredWeights):
    """Base weights with their adapters added in. Those that have any come back in fp32."""

    def __init__(self, stored: StoredWeights, adapters: Iterable[Adapter], peft: PeftConfig) -> None:
        self._stored, self._scale = stored, peft.alpha / peft.rank
        self._adapters: dict[str, list[Adapter]] = {}
        for adapter in adapters:
            self._adapters.setdefault(adapter.base.key, []).append(adapter)

    def read(self, key: str) -> torch.Tensor:
        read = self._stored.read
        if key not in self._adapters:
            return read(key)
        result = read(key).to(torch.float32, copy=True)
        for adapter in self._adapters[key]:
            add = result.addmm_ if result.ndim == 2 else result.baddbmm_
            add(spread_outputs(adapter, read(adapter.b.key).float()), read(adapter.a.key).float(), alpha=self._scale)
        return result


def spread_outputs(adapter: Adapter, b: torch.Tensor, slices: int = 1) -> torch.Tensor:
    """Put the rows of `b` where its piece's are in the base, with zeros between. `b` is one of `slices` slices."""
    packing, sizes = adapter.base.packing, list(pieces(adapter.base).values())
    groups = packing.groups if isinstance(packing, Qkv | Interleaved) else slices
    before, after = (sum(part) // groups for part in (sizes[: adapter.piece], sizes[adapter.piece + 1 :]))
    return F.pad(b.unflatten(-2, (groups // slices, -1)), (0, 0, before, after)).flatten(-3, -2)
