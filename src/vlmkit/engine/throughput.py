"""A step's TFLOP/s on each device, and their share of the device's peak."""

import itertools
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from vlmkit.data.batch import PackedBatch
from vlmkit.data.order import Cursor
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.inputs import parameter_dtype, training_plan
from vlmkit.job.job import Job
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.parallel.groups import Grid, local_device
from vlmkit.planning.devices import known_gpu
from vlmkit.planning.work import FlopCount, sample_costs
from vlmkit.specs.costs import ImageWork

_LONG_ENOUGH = 0.003  # Seconds, for one product to show the device's rate.
_USUAL_MFU = {"cpu": 0.75, "cuda": 0.3}  # Measured on CPU, and assumed for GPUs.
_STEPS_TO_JUDGE_BY = 20
_SIDES = (256, 512, 1024, 2048, 4096, 8192)


class Throughput:
    def __init__(self, job: Job, grid: Grid) -> None:
        self._count, self._grid = FlopCount(job), grid
        self._peak, source = _peak_flops(job, grid.device)
        print(f"mfu is against {self._peak / 1e12:.3g} TFLOP/s, {source}")  # To the rank's log.

    def of_step(
        self, batches: Sequence[PackedBatch], seconds: float, spared: Sequence[ImageWork] = ()
    ) -> dict[str, float]:
        """Every rank calls this, once the step is over. `batches` are its own, on the host."""
        flops, layout = self._count.of_batches(batches) - sum(map(self._count.of_images, spared)), self._grid.layout
        if layout.dp > 1:
            total = torch.tensor(flops, dtype=torch.float64, device=self._grid.device)
            dist.all_reduce(total, group=self._grid.decoder.dp)
            flops = total.item()
        rate = flops / seconds / layout.world
        return {"tflops": rate / 1e12, "mfu": rate / self._peak}


def step_flops(data: ChatData) -> float:
    """Return the mean of a run's first steps."""
    job, corpus = data.job, data.train_corpus
    assert corpus
    tower, decoder = sample_costs(job, corpus.lengths, corpus.image_tokens())
    costs, plan = tower + decoder, training_plan(job.config, corpus, None)
    first_steps = itertools.islice(plan.steps(Cursor(), job.config.train.global_batch), _STEPS_TO_JUDGE_BY)
    return sum(costs[row].sum() for rows, _ in first_steps for row in rows) / _STEPS_TO_JUDGE_BY


def expected_seconds(job: Job, flops: float) -> float:
    device = local_device(job.config.launcher.accelerator)
    return flops / (_USUAL_MFU[device.type] * _peak_flops(job, device)[0] * job.layout.world)


def _peak_flops(job: Job, device: torch.device) -> tuple[float, str]:
    if gpu := not accelerator_of(device).is_host and known_gpu(torch.cuda.get_device_name(device)):
        return gpu.peak_flops(job.config.train.precision), f"the nominal peak of an {gpu.name}"
    return _measured_flops(device, parameter_dtype(job)), "the measured rate of a matrix product"


def _measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Time ever larger products, the best of three each, until one is long enough to tell."""

    def seconds(matrix: torch.Tensor) -> float:
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # Which waits for a GPU.
        return time.perf_counter() - began

    with accelerator_of(device).fast_products(dtype):
        for side in _SIDES:
            matrix = torch.ones(side, side, device=device, dtype=dtype)
            if (best := min(seconds(matrix) for _ in range(3))) > _LONG_ENOUGH:
                break
    return 2 * side**3 / best
