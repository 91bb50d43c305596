"""Find the checkpoint that a task starts from. The ranks share the reading of its files."""

from collections.abc import Callable

import torch.distributed as dist

from vlmkit.base.errors import InputError
from vlmkit.base.text import shown
from vlmkit.engine.checksums import shared_damage
from vlmkit.engine.ranks import from_all
from vlmkit.runs.folder import RunFolder


def newest_sound_step(run: RunFolder, say: Callable[[str], None]) -> int:
    """Return 0 if the run has no checkpoint."""
    steps = from_all(run.saved_steps())
    if any(each != steps[0] for each in steps):
        raise InputError(f"the machines see different checkpoints in {run.path}; put run.dir on a disk that they share")
    damaged: list[str] = []
    for step in reversed(steps[0]):
        if not (found := shared_damage(run.checkpoint(step))):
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
