"""The ranks that the user's own `srun` or `torchrun` started, of which this process is one."""

import os
from dataclasses import dataclass

from vlmkit.base.errors import InputError


@dataclass(frozen=True)
class Allocation:
    starter: str  # "srun" or "torchrun"
    name: str  # The same on all its ranks, and shared with no other that runs at the time.
    rank: int
    world: int
    nodes: int
    binds_gpus: bool  # Each rank sees only its own GPU.

    def keys(self) -> dict[str, int]:
        if self.world % self.nodes:
            raise InputError(f"srun put {self.world} tasks on {self.nodes} nodes; give it --ntasks-per-node")
        return {"launcher.nodes": self.nodes, "launcher.devices": self.world // self.nodes}


def allocation() -> Allocation | None:
    """A lone task, such as an interactive shell, is not one: it starts its ranks as on any machine."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env and (world := int(env["WORLD_SIZE"])) > 1:
        name = f"{env['MASTER_ADDR']}_{env['MASTER_PORT']}"
        return Allocation("torchrun", name, int(env["RANK"]), world, int(env["GROUP_WORLD_SIZE"]), False)
    if (world := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        name = f"{env['SLURM_JOB_ID']}_{env.get('SLURM_RESTART_COUNT', 0)}_{env['SLURM_STEP_ID']}"
        one_gpu = "," not in env.get("CUDA_VISIBLE_DEVICES", ",")
        bound = one_gpu and any(key in env for key in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"))
        return Allocation("srun", name, int(env["SLURM_PROCID"]), world, int(env["SLURM_STEP_NUM_NODES"]), bound)
    return None
