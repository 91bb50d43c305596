"""What this machine has, and which ranks the user's own `srun` or `torchrun` started on it. Imports no torch."""

import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from vlmkit.base.errors import InputError

# Logits held at a time. Each chunk adds into the whole weight gradient, so GPUs want few chunks.
LOSS_CHUNK_ENTRIES = {"cuda": 1 << 28, "cpu": 1 << 23}
ROLLOUT_SLOTS = {"cpu": 32, "cuda": 128}  # The answers that an objective writes at one time.
SLOT_TOKENS = 512  # What the cache may hold for each. Longer prompts get fewer slots.
LOSS_CHUNK_ROWS = 256  # At least. With fewer, the products would wait for memory.

_FIRST_WITH_BF16, _FIRST_IN_CUDA_13 = 8.0, 7.5  # Compute capabilities.
_CGROUP_LIMITS = {"/sys/fs/cgroup": "memory.max", "/sys/fs/cgroup/memory": "memory.limit_in_bytes"}
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    capability: float = 9.0

    @property
    def has_bf16(self) -> bool:
        return self.capability >= _FIRST_WITH_BF16


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = [[cell.strip() for cell in line.split(",")] for line in lines if line.count(",") == 4]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = [name.strip() for name in visible.split(",") if name.strip()]
        if any(name.startswith("MIG-") for name in wanted):  # CUDA shows a process one slice, whose size we cannot see.
            rows = rows[:1]
        else:
            rows = [row for name in wanted for row in rows if name == row[0] or row[1].startswith(name)]
    # A GPU that shares the host's memory reports no size.
    return tuple(
        Gpu(name, int(mib) << 20 if mib.isdigit() else host_memory(), float(kind) if "." in kind else 9.0)
        for _, _, name, mib, kind in rows
    )


def why_torch_cannot_use(gpus: Iterable[Gpu]) -> str | None:
    """Its requirements tell, without the seconds of an import."""
    old = [gpu.name for gpu in gpus if gpu.capability < _FIRST_IN_CUDA_13]
    if old and any("-cu13" in each for each in metadata.requires("torch") or ()):
        return f"this torch is built for CUDA 13, which has dropped the {old[0]}; install its build for CUDA 12.6"
    return None


def host_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    own = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines if line.split(":")[1] in ("", "memory")]
    groups = {Path(), *own, *(parent for group in own for parent in group.parents)}  # Slurm limits a nested one.
    for path in (Path(root, group, name) for root, name in _CGROUP_LIMITS.items() for group in groups):
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)


def resident_memory() -> int:
    """The host memory that this process holds, or 0 where the system does not tell."""
    pages = Path("/proc/self/statm")
    return int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if pages.exists() else 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
