"""Which checkpoint is exported, its tensors in the export's precision, and their files, written one at a time."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file

from vlmkit.base.errors import InputError, RunError, alternatives
from vlmkit.base.files import update_json
from vlmkit.base.text import shown
from vlmkit.engine.inputs import parameter_dtype
from vlmkit.engine.starting_weights import as_trained, saved_weights
from vlmkit.job.job import Job
from vlmkit.runs.checkpoint_files import damage
from vlmkit.runs.run import Run
from vlmkit.weights.checkpoint import SavedWeights
from vlmkit.weights.huggingface import to_published
from vlmkit.weights.stored import MergedWeights, StoredWeights
from vlmkit.weights.table import StackedExperts, Weight

_MASTER = "optimizer.state.param."


class Snapshot:
    """A checkpoint's weights in the export's precision: `unmerged` with any adapters apart, and `merged`."""

    def __init__(self, job: Job, checkpoint: Path, dtype: torch.dtype) -> None:
        self.job, self.dtype = job, dtype
        stored = saved_weights(job, checkpoint)
        trained = _Trained(job, checkpoint, as_trained(job, stored), dtype)
        self.unquantized = _Rounded(job, _Trained(job, checkpoint, stored, dtype), dtype)  # Under QLoRA, on its source.
        self.unmerged = _Rounded(job, trained, dtype)
        self.merged = _Rounded(job, MergedWeights(trained, job.adapters, job.config.peft), dtype)


class _Trained(StoredWeights):
    """As the run's model held them. For another precision than bf16, a bf16 run's optimizer has more digits."""

    def __init__(self, job: Job, checkpoint: Path, weights: StoredWeights, dtype: torch.dtype) -> None:
        self._weights, self._optimizer = weights, SavedWeights(checkpoint)
        self._dtype = parameter_dtype(job)
        self._wants_masters = self._dtype not in (dtype, torch.float32)

    def read(self, key: str) -> torch.Tensor:
        if self._wants_masters and _MASTER + key in self._optimizer.keys:
            return self._optimizer.read(_MASTER + key)
        return self._weights.read(key).to(self._dtype)


class _Rounded(StoredWeights):
    def __init__(self, job: Job, weights: StoredWeights, dtype: torch.dtype) -> None:
        self._table, self._weights, self._dtype = job.weights, weights, dtype

    def read(self, key: str) -> torch.Tensor:
        tensor, name = self._weights.read(key), self._table[key].name
        if _is_finite(rounded := tensor.to(self._dtype)) or self._table[key].buffer:  # A bound may be infinite.
            return rounded
        if _is_finite(tensor):
            raise InputError(f"{name} has values too large for {self._dtype}; use --dtype bf16 or fp32")
        raise RunError(f"{name} has values that are not finite; export an earlier checkpoint with --step")


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(tensor.amin().isfinite() & tensor.amax().isfinite())  # Needs no second tensor of its size.


@contextlib.contextmanager
def held_checkpoint(
    run: Run, wanted: int | str | None, workspace: Path, say: Callable[[str], None]
) -> Iterator[tuple[int, Path]]:
    """Give a sound checkpoint's step, and a folder of it that a live run's pruning leaves alone if that can be had."""
    links = Run(workspace / "run")
    step, folder = _sound_checkpoint(run, wanted, links, say)
    try:
        yield step, folder
    except RunError as error:
        if not folder.exists():
            raise RunError(
                f"the run deleted {folder} while it was being read. Export to a folder on the run's own disk, where a "
                "checkpoint can be held, or raise checkpoint.keep"
            ) from None
        raise type(error)(str(error).replace(str(links.path), str(run.path))) from None


def _sound_checkpoint(run: Run, wanted: int | str | None, links: Run, say: Callable[[str], None]) -> tuple[int, Path]:
    damaged: dict[int, str] = {}
    while others := [step for step in run.saved_steps() if step not in damaged]:
        if wanted is not None and damaged:
            raise InputError("\n".join([*damaged.values(), f"Restore it, or use --step {alternatives(others)}."]))
        step = others[-1] if wanted is None else run.step(wanted)
        folder = links.checkpoint(step)
        try:
            shutil.copytree(run.checkpoint(step), folder, copy_function=os.link)
        except OSError:  # Another disk, or another user's files.
            folder = run.checkpoint(step)
        if not (found := damage(folder)):
            for report in damaged.values():
                say(f"Warning: {report}. Using step {step} instead.")
            return step, folder
        if step in run.saved_steps():  # Or else it was pruned just now, and there is a newer one.
            damaged[step] = f"{shown(run.checkpoint(step))} is damaged: {found}"
    raise InputError("\n".join([*damaged.values(), "No checkpoint is sound. Restore one."]))


def write_shards(
    folder: Path,
    table: Mapping[str, Weight],
    stored: StoredWeights,
    carried: Mapping[str, torch.Tensor],
    most_entries: int,
    transpose_experts: bool,
    done: Callable[[int], object],
) -> int:
    """Return the number of files. `done` is told each weight's entries, once it has been read."""
    shards = split_state_dict_into_shards_factory(
        {key: weight.size for key, weight in table.items()} | {name: each.numel() for name, each in carried.items()},
        get_storage_size=lambda entries: entries,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=most_entries,
    ).filename_to_tensors
    files: dict[str, str] = {}
    total = 0
    for file, keys in shards.items():
        tensors = {name: carried[name] for name in keys if name in carried}
        for key in (key for key in keys if key in table):
            tensors |= published(table[key], stored.read(key), transpose_experts)
            done(table[key].size)
        save_tensors(folder / file, tensors)
        files |= dict.fromkeys(tensors, file)
        total += sum(tensor.nbytes for tensor in tensors.values())
    update_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
    return len(shards)


def published(weight: Weight, whole: torch.Tensor, transpose_experts: bool) -> dict[str, torch.Tensor]:
    """`transpose_experts` leaves them as we hold them, and not as they are published."""
    as_held = transpose_experts and isinstance(weight.packing, StackedExperts)
    pieces = [whole] if as_held else to_published(weight, whole)
    return {name: piece.contiguous() for name, piece in zip(weight.published, pieces, strict=True)}


def save_tensors(file: Path, tensors: dict[str, torch.Tensor]) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    # safetensors keeps its files from a server's user, unlike the umask.
    file.chmod(file.parent.stat().st_mode & 0o666)
