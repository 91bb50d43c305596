"""Write a model's tensors as safetensors files with an index, holding one file's worth at a time."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from vlmkit.weights.mapping import to_published
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import StackedExperts, Weight


def plan_shards(weights: Iterable[Weight], dtype: torch.dtype, most_bytes: int) -> list[list[Weight]]:
    """A weight that is larger than a shard has one to itself."""
    shards: list[list[Weight]] = []
    room = 0
    for weight in weights:
        if not shards or weight.size * dtype.itemsize > room:
            shards.append([])
            room = most_bytes
        shards[-1].append(weight)
        room -= weight.size * dtype.itemsize
    return shards


def write_shards(
    folder: Path,
    shards: list[list[Weight]],
    stored: StoredWeights,
    transpose_experts: bool,
    done: Callable[[int], object],
) -> None:
    """`done` is told each weight's entries, once it has been read."""
    files: dict[str, str] = {}
    total = 0
    for number, weights in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        tensors: dict[str, torch.Tensor] = {}
        for weight in weights:
            tensors |= published(weight, stored.read(weight.key), transpose_experts)
            done(weight.size)
        save_tensors(folder / file, tensors)
        files |= dict.fromkeys(tensors, file)
        total += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(files.items()))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def published(weight: Weight, whole: torch.Tensor, transpose_experts: bool) -> dict[str, torch.Tensor]:
    """`transpose_experts` leaves them as we hold them, and not as they are published."""
    as_held = transpose_experts and isinstance(weight.packing, StackedExperts)
    pieces = [whole] if as_held else to_published(weight, whole)
    return {name: piece.contiguous() for name, piece in zip(weight.published, pieces, strict=True)}


def save_tensors(file: Path, tensors: dict[str, torch.Tensor]) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(
        file.parent.stat().st_mode & 0o666
    )  # safetensors keeps its files from a server's user, unlike the umask.
