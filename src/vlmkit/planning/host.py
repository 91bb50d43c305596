"""What a job needs of each node beside its GPUs, and how long it takes to stop. These are margins, not measurements."""

from vlmkit.job.job import Job
from vlmkit.planning.devices import Device, device_of
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.memory import checkpoint_bytes, exact_state
from vlmkit.runs.checkpoint_files import FILE_BYTES

USABLE_HOST_SHARE = 0.8  # A save goes on in the background only if its copy stays within this.
_RANK_BYTES = 4 << 30  # torch, CUDA's and NCCL's host side, and the pages of a weights file that is being read.
_WORKER_BYTES = 512 << 20
_PIXEL_COPIES = 4  # Of a micro-batch: decoded, cut up, on its way, and pinned.
_NODE_WRITE_RATE, _MOST_WRITE_RATE = 0.5e9, 5e9  # Bytes a second to a shared disk, with the checksums.


def node_bytes(job: Job) -> float:
    state = checkpoint_bytes(job) / (job.config.launcher.nodes or 1)
    return (held_bytes(job, device_of(job.config)) + state * job.config.checkpoint.async_save) / USABLE_HOST_SHARE


def held_bytes(job: Job, device: Device) -> float:
    """Without the copy of a background save, which is made only where it fits."""
    config, launcher = job.config, job.config.launcher
    planner = planner_of(job, device)
    pixels = planner.work.images.patches * job.architecture.tower.patch_values
    workers = (config.data.workers or 0) * (_WORKER_BYTES + _PIXEL_COPIES * pixels)
    state = checkpoint_bytes(job) / (launcher.nodes or 1)
    held = (launcher.devices or 1) * (_RANK_BYTES + workers) + min(state, (launcher.devices or 1) * FILE_BYTES)
    if launcher.accelerator == "cuda":
        held += offloaded_bytes(job)
    else:
        estimate = planner.estimate(job.layout, config.train.recompute)
        held += estimate.peak * (launcher.devices or 1)
    return held


def offloaded_bytes(job: Job) -> float:
    """The optimizer's state in the host memory of the fullest node."""
    if not job.config.optim.offload:
        return 0
    return max(state.optimizer for state in exact_state(job, job.layout)) * (job.config.launcher.devices or 1)


def seconds_to_stop(job: Job) -> float:
    """A step and a save."""
    step = planner_of(job, device_of(job.config)).seconds(job.layout, job.config.train.recompute)
    return step + checkpoint_bytes(job) / min(_MOST_WRITE_RATE, _NODE_WRITE_RATE * (job.config.launcher.nodes or 1))
