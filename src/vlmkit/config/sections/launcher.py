"""Where a run takes place."""

from dataclasses import dataclass, field
from typing import Any

from vlmkit.config.sections.limits import at_least, one_of

# The keys that only one kind of launcher reads.
KEYS_OF_KIND = {
    "local": ("node_rank", "master_addr"),
    "slurm": (
        *("account", "partition", "qos", "time", "gpu_type", "request_gpus", "cpus_per_task", "sbatch", "srun"),
        *("setup", "python", "container", "mounts", "job_dir", "warn_seconds", "retries", "wait"),
    ),
}


@dataclass
class LauncherConfig:
    kind: str = one_of("local", "local", "slurm")
    nodes: int | None = at_least(1, None)
    devices: int | None = at_least(1, None)
    accelerator: str = one_of("auto", "auto", "cpu", "cuda")
    check_fit: bool = True
    env: dict[str, Any] = field(default_factory=dict)
    master_port: int | None = at_least(1, None)

    node_rank: int | None = at_least(0, None)
    master_addr: str | None = None

    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    time: str | None = None
    gpu_type: str | None = None
    request_gpus: bool = True
    cpus_per_task: int | None = at_least(1, None)
    sbatch: dict[str, Any] = field(default_factory=dict)
    srun: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    python: str | None = None
    container: str | None = None
    mounts: list[str] = field(default_factory=list)
    job_dir: str | None = None
    warn_seconds: int | None = at_least(1, None)
    retries: int = at_least(0, 1)
    wait: bool = False

    ssh_host: str | None = None
    ssh_options: list[str] = field(default_factory=list)
    ssh_dir: str = "~"
    ssh_python: str = "python3"


@dataclass
class ClusterConfig:
    """The cluster of 80 GB H100s that a recipe is sized for."""

    nodes: int = at_least(1, 1)
    devices: int = at_least(1, 1)


@dataclass
class RunConfig:
    dir: str | None = None
