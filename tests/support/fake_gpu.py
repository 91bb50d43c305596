"""A GPU that computes nothing and takes no memory: its tensors are fake, and the host's are real.

torch's fake tensors check devices, shapes and types. This adds the limits of CUDA's kernels, and notes each wait.
"""

import dataclasses
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch._C._distributed_c10d import FakeWork
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.ranks import run_alone
from vlmkit.parallel import groups

CUDA, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
_TYPE_NAMES = {torch.float32: "Float", torch.bfloat16: "BFloat16"}
aten = torch.ops.aten
_ATOMIC_SUMS = (aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_)
_SCALINGS = (aten.mul, aten.mul_, aten.div, aten.div_)


def on_fake_gpu(job, function, capability=(9, 0)):
    """Return `function(grid, gpu)` of the job's first rank. The other ranks exist only as the sizes of groups."""

    def run():
        gpu = FakeGpu()
        _replace_driver(gpu, capability)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=job.layout.world)
        with mock.patch("vlmkit.parallel.cpu.adapted_megatron"):
            grid = dataclasses.replace(groups.join(job.layout, CPU, seed=0), device=CUDA)
        with gpu:
            return function(grid, gpu)

    return run_alone(run)


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.calls = Counter()  # By operator, and by overload.
        self.attention_heads = set()  # Of flash attention: each head size, and whether it was causal.
        self.waits = []  # Where each came from, and whether that was within Megatron's schedule.
        self.routed_rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return META  # Only C++ asks this way. Told the truth, its autograd would want streams from the driver.
        if kwargs.get("device") == META:
            kwargs = kwargs | {"device": CUDA}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_gpu = [isinstance(each, FakeTensor) for each in tensors]
        target = kwargs.get("device")
        if func.namespace == "c10d":
            assert all(on_gpu), f"NCCL takes no host tensor, and {func} got one"
            return _collective(func, args)
        if not any(on_gpu) and (target is None or target.type != "cuda"):
            return func(*args, **kwargs)
        self.calls.update((func.overloadpacket.__name__, func.__name__))
        if func is aten._local_scalar_dense.default:
            self.wait()
            return 1.0 if args[0].is_floating_point() else 1
        if func is aten._to_copy.default and target and (target.type == "cuda") != on_gpu[0]:
            if not kwargs.get("non_blocking"):
                self.wait()
            if on_gpu[0]:
                return self._made_up(args[0])
        is_blocking_copy = func is aten.copy_.default and not any(args[2:])
        if (is_blocking_copy or func.overloadpacket in (aten.index, aten.index_put_)) and not all(on_gpu):
            self.wait()
        self._check_limits(func, args)
        with self.fake:
            result = func(*args, **kwargs)
        for each in tree_leaves(result):
            if isinstance(each, FakeTensor) and each.fake_device == META:
                each.fake_device = CUDA
        return result

    def wait(self):
        frame, files = sys._getframe(), []
        while frame := frame.f_back:
            files.append(Path(frame.f_code.co_filename))
        caller = next(file for file in files if {"vlmkit", "megatron"} & {*file.parts} and "tests" not in file.parts)
        self.waits.append((caller.name, any(file.name == "schedules.py" for file in files)))

    def _made_up(self, tensor):
        """Only the experts' dispatcher goes by what it reads, and is told that they share its rows evenly."""
        if tensor.is_floating_point():
            return torch.ones(tensor.shape, dtype=tensor.dtype)
        return (torch.arange(tensor.numel() + 1) * self.routed_rows // tensor.numel()).diff().view(tensor.shape)

    def _check_limits(self, func, args):
        if func is torch.ops.torch_attn._varlen_attn.default:
            query, key, value, *bounds = args[:5]
            assert torch.cuda.get_device_capability() >= (8, 0), "flash attention needs Ampere"
            assert {query.dtype, key.dtype, value.dtype} == {torch.bfloat16}, "flash attention takes 16 bits"
            assert query.shape[2] in range(8, 257, 8), f"flash attention has no head size {query.shape[2]}"
            assert all((each.device, each.dtype) == (CUDA, torch.int32) for each in bounds)
            sees_no_later_key = any(args[7:8]) or any(window[1] == 0 for window in args[9:10] if window)
            self.attention_heads.add((query.shape[2], sees_no_later_key))
        elif func is aten._grouped_mm.default:
            assert (args[2].device, args[2].dtype) == (CUDA, torch.int32)
            for matrix in args[:2]:
                steps = [matrix.storage_offset(), *(stride for stride in matrix.stride() if stride != 1)]
                assert not any(step * matrix.itemsize % 16 for step in steps), "grouped_mm needs rows of 16 bytes"
        elif func.overloadpacket in _SCALINGS and isinstance(args[1], FakeTensor) and args[0].dtype == torch.bfloat16:
            assert args[1].ndim or args[1].dtype == torch.bfloat16, "CUDA would round this scale to bf16"
        elif func.overloadpacket in _ATOMIC_SUMS and args[0].dtype == torch.bfloat16:
            assert args[3].numel() <= args[0].numel(), "rows that meet would be added in bf16, in any order"


def _collective(func, args):
    """Each changes its first argument in place, and some return that as well."""
    work = FakeWork().boxed()
    return (args[0], work) if len(func._schema.returns) == 2 else work


def _to(tensor, *args, **kwargs):
    """A tensor that is on the device already is not copied."""
    args, kwargs = tree_map_only(torch.device, lambda device: META if device == CUDA else device, (args, kwargs))
    return torch.Tensor.to(tensor, *args, **kwargs)


def _replace_driver(gpu, capability):
    """For the rest of this process."""
    stream = mock.MagicMock()
    stream.synchronize = stream.record_event.return_value.synchronize = gpu.wait
    generator = torch.Generator()
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        current_device=lambda: 0,
        get_device_capability=lambda device=None: capability,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: gpu.wait(),
        manual_seed=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        **dict.fromkeys(("Stream", "Event", "stream", "current_stream"), lambda *_, **__: stream),
    )
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    megatron_random._set_cuda_rng_state = lambda state, **_: None
    torch.Generator = lambda device=None, make=torch.Generator: make()
    dist.all_gather_object = lambda values, value, group=None: values.__setitem__(slice(None), [value] * len(values))
    ThreadPoolExecutor.map = lambda pool, function, values: map(function, values)  # A dispatch mode is one thread's.
    torch._C._set_only_lift_cpu_tensors(True)  # So that torch.tensor(device="cuda") shows as the copy that it is.
    torch._C._ensureCUDADeviceGuardSet()
    FakeTensor.is_cuda, FakeTensor.is_meta = True, False
    FakeTensor.type = lambda tensor, *to: tensor.to(*to) if to else f"torch.cuda.{_TYPE_NAMES[tensor.dtype]}Tensor"
    FakeTensor.to = _to
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    FakeTensor.record_stream = lambda tensor, stream: None

    def preprocess(dispatcher, routing_map, count=MoEAlltoAllTokenDispatcher.preprocess):
        gpu.routed_rows = len(routing_map) * dispatcher.config.moe_router_topk
        return count(dispatcher, routing_map)

    MoEAlltoAllTokenDispatcher.preprocess = preprocess
