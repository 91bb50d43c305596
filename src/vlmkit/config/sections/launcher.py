"""Where a run takes place."""

from dataclasses import dataclass

from vlmkit.config.sections.limits import at_least, one_of


@dataclass
class LauncherConfig:
    devices: int | None = at_least(1, None)
    accelerator: str = one_of("auto", "auto", "cpu", "cuda")
    check_fit: bool = True


@dataclass
class ClusterConfig:
    """The cluster of 80 GB H100s that a recipe is sized for."""

    nodes: int = at_least(1, 1)
    devices: int = at_least(1, 1)


@dataclass
class RunConfig:
    dir: str | None = None
