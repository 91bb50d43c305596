"""The keys whose defaults depend on the machine that runs the job."""

from vlmkit.config.schema import Config
from vlmkit.errors import InputError
from vlmkit.models.family import Architecture
from vlmkit.planning.hardware import visible_gpus
from vlmkit.planning.layout import fewest_ranks

_GPU_WORKERS = 4


def settle_machine(config: Config, architecture: Architecture) -> None:
    launcher = config.launcher
    if launcher.accelerator == "auto":
        launcher.accelerator = "cuda" if visible_gpus() else "cpu"
    on_gpu, fewest = launcher.accelerator == "cuda", fewest_ranks(config.parallel, architecture)
    if on_gpu and not visible_gpus():
        raise InputError("launcher.accelerator=cuda, but nvidia-smi shows no GPU; use auto or cpu")
    launcher.devices = launcher.devices or (max(len(visible_gpus()), fewest) if on_gpu else fewest)
    config.train.precision = config.train.precision or ("bf16" if on_gpu else "fp32")
    if config.data.workers is None:  # On CPU, workers would take their cores from the model.
        config.data.workers = _GPU_WORKERS if on_gpu else 0
    if not on_gpu and (config.model.backend == "te" or config.train.precision == "fp8"):
        asked, other = (
            ("model.backend=te", "torch") if config.model.backend == "te" else ("train.precision=fp8", "bf16")
        )
        raise InputError(f"{asked} needs Transformer Engine on an NVIDIA GPU, and this run is on CPU; use {other}")


def rank_count(config: Config) -> int:
    return config.launcher.devices or 1
