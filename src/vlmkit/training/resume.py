"""Find the checkpoint that a task starts from. The ranks share the reading of its files."""

from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from vlmkit.config.checkpoint_files import damage
from vlmkit.config.run_folder import RunFolder
from vlmkit.errors import InputError
from vlmkit.planning.job import Job
from vlmkit.planning.sources import as_run
from vlmkit.training.ranks import from_all
from vlmkit.training.starting_weights import Fill, starting_weights
from vlmkit.training.summary import shown


def _damage(folder: Path) -> str | None:
    return next(filter(None, from_all(damage(folder, dist.get_rank(), dist.get_world_size()))), None)


def newest_sound_step(run: RunFolder, say: Callable[[str], None]) -> int:
    """Return 0 if the run has no checkpoint."""
    steps = from_all(run.saved_steps())
    if any(each != steps[0] for each in steps):
        raise InputError(f"the machines see different checkpoints in {run.path}; put run.dir on a disk that they share")
    damaged: list[str] = []
    for step in reversed(steps[0]):
        if not (found := _damage(run.checkpoint(step))):
            for report in damaged:
                say(f"Warning: {report}. Using step {step} instead.")
            return step
        damaged.append(f"{shown(run.checkpoint(step))} is damaged: {found}")
    if damaged:
        raise InputError("\n".join([*damaged, "No checkpoint is sound. Restore one, or choose another run.dir."]))
    return 0


def was_validated(run: RunFolder, step: int) -> bool:
    lines = run.read_metrics() if dist.get_rank() == 0 else []
    return from_all(any(line["step"] == step and "val_loss" in line for line in lines))[0]


def checked_starting_weights(job: Job) -> Fill:
    source = job.config.model.pretrained
    checkpoint = run.latest_checkpoint() if source and (run := as_run(source)) else None
    if checkpoint and (found := _damage(checkpoint)):
        raise InputError(f"model.pretrained: {checkpoint} is damaged: {found}. Remove it to use the checkpoint before")
    return starting_weights(job)
