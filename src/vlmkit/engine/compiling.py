"""Settle `train.compile` for a run."""

from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.inputs import parameter_dtype
from vlmkit.engine.throughput import step_flops
from vlmkit.nn.fusion import compiler_fault
from vlmkit.parallel.groups import local_device

# For each rank: about 15 minutes of two CPU cores, and 5 of an H100. Compiling takes up to a minute on either.
_FLOPS_THAT_REPAY = {"cpu": 1e14, "cuda": 1e17}


def choose_fusion(data: ChatData) -> tuple[bool, list[tuple[str, str]]]:
    """Return whether to fuse, and the summary's line. It goes by the whole run and no clock, so a resume agrees."""
    job, asked = data.job, data.job.config.train.compile
    device = local_device(job.config.launcher.accelerator)
    if asked == "auto":
        flops = 0 if job.config.scale == "tiny" else step_flops(data) * data.total_steps
        asked = flops / job.layout.world >= _FLOPS_THAT_REPAY[device.type]
    if not asked:
        return False, []
    if fault := compiler_fault(device, parameter_dtype(job)):
        return False, [("Kernels", f"not fused, which is slower: {fault}")]
    return True, [("Kernels", "fused by torch.compile, which slows the first step; train.compile=false turns that off")]
