"""Random starting weights that depend on the seed alone, so that every layout starts from the same model."""

import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from vlmkit.weights.placement import Placed, Slab
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import Weight

_BAND = 1024  # Rows drawn from one seed. A rank draws only the bands that it holds part of.


class FreshWeights(StoredWeights):
    """A GPU draws other numbers than the CPU, so `read` returns what a run started from only on its `device`."""

    def __init__(self, table: Mapping[str, Weight], seed: int, device: torch.device | None = None) -> None:
        self._table, self._seed, self._device = table, seed, device

    def read(self, key: str) -> torch.Tensor:
        shape = self._table[key].shape
        whole = Placed(key, shape, torch.empty(shape, device=self._device), (Slab((0,) * len(shape), shape, 0),))
        self.load_into([whole])
        return whole.local.cpu()

    def load_into(self, parameters: Iterable[Placed]) -> None:
        fill_fresh(parameters, self._table, self._seed)


def fill_fresh(parameters: Iterable[Placed], table: Mapping[str, Weight], seed: int) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # A generator uses one core.
        list(pool.map(lambda placed: _fill(placed, table[placed.key], seed), parameters))


def _fill(placed: Placed, weight: Weight, seed: int) -> None:
    if not weight.std:
        placed.local.detach().fill_(weight.mean)
        return
    generator = torch.Generator(placed.local.device)
    missing_axes = 3 - len(weight.shape)
    _, height, width = (1,) * missing_axes + weight.shape
    for block in placed.blocks:
        stack = block.view(placed.local)[(None,) * missing_axes]
        matrices, rows, columns = (slice(0, 1),) * missing_axes + block.slices
        for number, matrix in enumerate(stack, start=matrices.start):
            for top in range(rows.start - rows.start % _BAND, rows.stop, _BAND):
                generator.manual_seed(zlib.crc32(f"{seed} {weight.key} {number} {top}".encode()))
                band = torch.empty(min(_BAND, height - top), width, device=matrix.device)
                band.normal_(weight.mean, weight.std, generator=generator)
                first, last = max(top, rows.start), min(top + _BAND, rows.stop)
                matrix[first - rows.start : last - rows.start] = band[first - top : last - top, columns]
