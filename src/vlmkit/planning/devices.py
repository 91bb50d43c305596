"""The devices that a plan is for: their memory, their nominal speeds, and what the runtime takes beside tensors."""

import re
from dataclasses import dataclass, replace

from vlmkit.base.errors import InputError, alternatives
from vlmkit.base.hardware import allocation, host_memory, usable_cores, visible_gpus
from vlmkit.config.schema import Config, Layout

_CONTEXT_BYTES = 1 << 30  # CUDA's context, its kernels and their workspaces.
_NCCL_BYTES = 2 << 30
_FRAGMENTATION = 0.08  # Of the tensors.
_PROCESS_BYTES = 600 << 20  # What a CPU rank holds once it has imported torch and Megatron.
_USABLE_HOST_SHARE = 0.9
_CORE_FLOPS = 5e10
_SIZE = re.compile(r"(\d{1,4}(?:\.\d+)?) ?(?:g|gb|gib)?")


@dataclass(frozen=True)
class Device:
    name: str
    memory: int  # A CPU's is that of its whole machine.
    bf16_flops: float  # Each second, without sparsity.
    fp32_flops: float
    memory_rate: float  # Bytes a second, as are the next two.
    link_rate: float  # One way, to the other devices of its node.
    network_rate: float  # One way, to other nodes.
    is_cpu: bool = False
    has_bf16: bool = True

    def peak_flops(self, precision: str | None) -> float:
        """FP8 counts as bf16, since only some of a step's products use it."""
        return self.fp32_flops if precision == "fp32" else self.bf16_flops

    def tensor_bytes(self, peaks: list[float], layout: Layout, per_node: int) -> float:
        """`peaks` has a rank of each stage. CPU ranks share their machine's memory."""
        return sum(peaks) / layout.stages * per_node if self.is_cpu else max(peaks)

    def allowance(self, tensors: float, layout: Layout, per_node: int) -> float:
        """What is needed beside the tensors. It is a margin, and for GPUs not a measurement."""
        if self.is_cpu:
            return per_node * _PROCESS_BYTES + (1 - _USABLE_HOST_SHARE) * self.memory
        return _CONTEXT_BYTES + _NCCL_BYTES * (layout.world > 1) + _FRAGMENTATION * tensors


GPUS = {
    "a100-40": Device("A100 40GB", 40_960 << 20, 312e12, 19.5e12, 1.55e12, 300e9, 25e9),
    "a100-80": Device("A100 80GB", 81_920 << 20, 312e12, 19.5e12, 2.0e12, 300e9, 25e9),
    "h100": Device("H100", 81_559 << 20, 989e12, 67e12, 3.35e12, 450e9, 50e9),
    "h200": Device("H200", 143_771 << 20, 989e12, 67e12, 4.8e12, 450e9, 50e9),
    "b200": Device("B200", 183_359 << 20, 2250e12, 75e12, 7.7e12, 900e9, 50e9),
    "l40s": Device("L40S", 46_068 << 20, 362e12, 91.6e12, 0.86e12, 32e9, 25e9),
    "a6000": Device("RTX A6000", 49_140 << 20, 155e12, 38.7e12, 0.77e12, 32e9, 25e9),
    "a40": Device("A40", 46_068 << 20, 150e12, 37.4e12, 0.7e12, 32e9, 25e9),
    "rtx5090": Device("RTX 5090", 32_607 << 20, 210e12, 105e12, 1.79e12, 64e9, 25e9),
    "rtx4090": Device("RTX 4090", 24_564 << 20, 165e12, 82.6e12, 1.0e12, 32e9, 25e9),
    "rtx3090": Device("RTX 3090", 24_576 << 20, 71e12, 35.6e12, 0.94e12, 32e9, 25e9),
    "a10": Device("A10", 23_028 << 20, 125e12, 31.2e12, 0.6e12, 32e9, 25e9),
    "l4": Device("L4", 23_034 << 20, 121e12, 30.3e12, 0.3e12, 32e9, 25e9),
    "v100": Device("V100", 16_384 << 20, 15.7e12, 15.7e12, 0.9e12, 150e9, 25e9, has_bf16=False),
    "t4": Device("T4", 15_360 << 20, 8.1e12, 8.1e12, 0.32e12, 16e9, 25e9, has_bf16=False),
}


def known_gpu(name: str) -> Device | None:
    """Read a name as a user, Slurm or nvidia-smi spells it. Cards with lower clocks and slices are not known."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"rtx[ _-]?(?=\d)", "rtx", name.lower()))
    if "mig" in words:
        return None
    if "a100" in words:
        return GPUS["a100-40" if "40" in name.lower().partition("a100")[2] else "a100-80"]
    return (
        None
        if {"pcie", "nvl", "laptop"}.intersection(words)
        else next((GPUS[word] for word in words if word in GPUS), None)
    )


def named_gpu(text: str) -> Device:
    """A GPU that is known by its memory alone is timed as an H100."""
    if (size := _SIZE.fullmatch(text.lower())) and float(size[1]) >= 1:
        return replace(GPUS["h100"], name=f"GPU of {size[1]} GiB", memory=round(float(size[1]) * 2**30))
    stated = re.search(r"[ _-](\d{1,3}) ?(?:g|gb|gib)?$", text.lower())
    if (gpu := known_gpu(text)) and not (stated and abs(int(stated[1]) * 2**30 / gpu.memory - 1) > 0.1):
        return gpu
    raise InputError(f"plan.gpu={text} is not known; use {alternatives([*GPUS, 'a memory size such as 24GB'])}")


def device_of(config: Config, elsewhere: bool = False) -> Device:
    """The job's device: this machine's, unless the job is queued, or is only planned for `elsewhere`."""
    launcher = config.launcher
    if launcher.accelerator == "cpu":
        flops = _CORE_FLOPS * max(1, usable_cores() // (launcher.devices or 1))
        return Device("CPU", host_memory(), flops, flops, 2e10, 2e9, 1e9, is_cpu=True)
    if elsewhere or (launcher.kind == "slurm" and not allocation()):
        return named_gpu(config.plan.gpu) if config.plan.gpu else known_gpu(launcher.gpu_type or "") or GPUS["h100"]
    least = min(visible_gpus(), key=lambda gpu: gpu.memory)
    return replace(known_gpu(least.name) or GPUS["h100"], name=least.name, memory=least.memory)
