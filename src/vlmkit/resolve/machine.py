"""The keys whose defaults depend on the machines that run the job."""

import math
import re

from vlmkit.base.errors import InputError
from vlmkit.base.hardware import allocation, visible_gpus, why_torch_cannot_use
from vlmkit.config.keys import with_keys
from vlmkit.config.schema import KEYS_OF_KIND, Config, LauncherConfig
from vlmkit.models.architecture import Architecture
from vlmkit.planning.devices import device_of
from vlmkit.planning.layout import fewest_ranks

_GPU_WORKERS = 4
_MOST_GPUS_PER_NODE = 8
_HIGHEST_PORT = 65535


def on_machine(config: Config, architecture: Architecture) -> Config:
    """Settle the counts of nodes and devices and the accelerator, for this machine or for Slurm's queue."""
    launcher, fewest = config.launcher, fewest_ranks(config.parallel, architecture)
    _check_launcher(launcher)
    queued = launcher.kind == "slurm" and not allocation()
    as_sized = queued and config.scale == "full"
    nodes = launcher.nodes or (config.sized_for.nodes if as_sized else 1)
    devices = fewest // math.gcd(fewest, nodes)
    if not queued:
        config = with_accelerator(config)
        if config.launcher.accelerator == "cuda":
            devices = max(len(visible_gpus()), devices)
    elif launcher.accelerator != "auto":
        config = _for_accelerator(config, launcher.accelerator, device_of(config, elsewhere=True).has_bf16)
    elif as_sized:  # A rehearsal takes what its nodes turn out to have.
        config = _for_accelerator(config, "cuda", device_of(config, elsewhere=True).has_bf16)
    if as_sized and (config.sized_for.devices % devices == 0 or devices > _MOST_GPUS_PER_NODE):
        devices = config.sized_for.devices
    config = with_keys(config, {"launcher.nodes": nodes, "launcher.devices": launcher.devices or devices})
    if nodes > 1 or queued:
        _check_nodes(config, fewest)
    return config


def is_elsewhere(config: Config) -> bool:
    """Whether `plan` is about GPUs that need not be here. Unless some are named, only a full recipe's are."""
    if config.plan.gpu and config.launcher.accelerator == "cpu":
        raise InputError(f"plan.gpu={config.plan.gpu} and launcher.accelerator=cpu are both set; keep one")
    is_sized = config.scale == "full" and config.has_recipe
    return config.launcher.accelerator != "cpu" and (is_sized or bool(config.plan.gpu))


def on_cluster(config: Config, architecture: Architecture) -> Config:
    """Take the cluster that the recipe is sized for, or as much of it as the layout and the batch can use."""
    nodes, devices, parallel, sized = config.launcher.nodes, config.launcher.devices, config.parallel, config.sized_for
    fewest = fewest_ranks(parallel, architecture)
    if not (nodes or devices):
        replica = parallel.tp * parallel.cp * (parallel.pp + parallel.encoder_pp)
        counts = range(fewest, sized.nodes * sized.devices + 1, fewest)
        ranks = max((count for count in counts if config.train.global_batch % (count // replica) == 0), default=fewest)
        devices = max(size for size in range(1, _MOST_GPUS_PER_NODE + 1) if ranks % size == 0)
        if ranks % sized.devices == 0 and sized.devices > 1:
            devices = sized.devices
        nodes = ranks // devices
    config = with_keys(config, {"launcher.nodes": nodes or sized.nodes, "launcher.devices": devices or sized.devices})
    config = _for_accelerator(config, "cuda", device_of(config, elsewhere=True).has_bf16)
    _check_nodes(config, fewest)
    return config


def _check_nodes(config: Config, fewest: int) -> None:
    nodes, devices = config.launcher.nodes or 1, config.launcher.devices or 1
    if rank_count(config) % fewest:
        enough = math.lcm(fewest, devices) // devices
        raise InputError(
            f"the layout needs a multiple of {fewest} ranks, and launcher.nodes={nodes} x launcher.devices="
            f"{devices} is {rank_count(config)}; use launcher.nodes={math.ceil(nodes / enough) * enough}, "
            "lower the parallel degrees, or let parallel=auto choose them"
        )


def with_accelerator(config: Config) -> Config:
    """Call this on a machine that runs ranks."""
    launcher, asked = config.launcher, config.launcher.accelerator
    if asked == "cuda" and not visible_gpus():
        raise InputError("launcher.accelerator=cuda, but nvidia-smi shows no GPU; use auto or cpu")
    accelerator = "cuda" if asked != "cpu" and visible_gpus() else "cpu"
    is_this_torch = not (launcher.container or launcher.python or launcher.setup)
    if accelerator == "cuda" and is_this_torch and (why := why_torch_cannot_use(visible_gpus())):
        raise InputError(f"{why}, or set launcher.accelerator=cpu")
    return _for_accelerator(config, accelerator, all(gpu.has_bf16 for gpu in visible_gpus()))


def _for_accelerator(config: Config, accelerator: str, has_bf16: bool) -> Config:
    on_gpu, workers = accelerator == "cuda", config.data.workers
    if not on_gpu and (config.model.backend == "te" or config.train.precision == "fp8"):
        asked, other = (
            ("model.backend=te", "torch") if config.model.backend == "te" else ("train.precision=fp8", "bf16")
        )
        raise InputError(f"{asked} needs Transformer Engine on an NVIDIA GPU, and this run is on CPU; use {other}")
    if workers is None:  # On CPU, workers would take their cores from the model.
        workers = _GPU_WORKERS if on_gpu else 0
    keys = {
        "train.precision": config.train.precision or ("bf16" if on_gpu and has_bf16 else "fp32"),
        "data.workers": workers,
    }
    return with_keys(config, keys | {"launcher.accelerator": accelerator})


def _check_launcher(launcher: LauncherConfig) -> None:
    defaults = LauncherConfig()
    for kind, keys in KEYS_OF_KIND.items():
        for key in keys:
            if kind != launcher.kind and getattr(launcher, key) != getattr(defaults, key):
                raise InputError(f"launcher.{key} has no effect here; it belongs to launcher={kind}")
    if launcher.ssh_host:
        raise InputError("only train, eval, verify and jobs go over SSH; add launcher.ssh_host=null")
    for name, value in launcher.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise InputError(f"launcher.env: {name!r} is not a variable's name; use letters, digits and _")
        if type(value) not in (str, int, float) or "\0" in str(value):
            raise InputError(f"launcher.env.{name}={value!r} must be text or a number; put it in quotes")
    if (launcher.master_port or 0) > _HIGHEST_PORT:
        raise InputError(f"launcher.master_port={launcher.master_port} must be at most {_HIGHEST_PORT}")


def rank_count(config: Config) -> int:
    return (config.launcher.nodes or 1) * (config.launcher.devices or 1)
