"""Bytes that a GPU would move outside matrix products and attention, for one row of 8,192 tokens in bf16.

A real step runs on fake CUDA tensors. A plain operator moves its inputs and outputs. A compiled formula moves what the
kernels of Inductor's schedule for an H100 read and write.
"""

import argparse
import copy
import inspect
import tempfile
import traceback
import types
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.commands import make_job
from tests.support.fake_gpu import CUDA, on_fake_gpu
from tests.support.samples import chat, write_jsonl
from vlmkit.config.keys import with_keys
from vlmkit.engine.engine import Engine
from vlmkit.engine.steps import StepFunctions
from vlmkit.resolve.settle import job_of
from vlmkit.verification.measure import training_data

TOKENS = 8192
_PRODUCTS = ("mm", "addmm", "addmm_", "_varlen_attn", "_varlen_attn_backward")
_MOVE_NOTHING = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "device")
_H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
)


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[tuple[bool, str]] = Counter()  # By whether it is the loss's, and by kernel.
        self._sizes: dict[Any, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not func.is_view and name not in (*_PRODUCTS, *_MOVE_NOTHING):
            read = args[1:] if name in ("copy_", "fill_", "zero_") else args
            if name in ("gather", "scatter_add_"):  # They touch one entry for each index.
                self.note(name, 3 * args[2].nbytes)
            else:
                self.note(name, sum(map(_stored_bytes, tree_leaves((read, result)))))
        return result

    def note(self, kernel: str, size: int) -> None:
        """DDP's zeroing and exchange come once in a step, however many rows it has."""
        files = {Path(frame.f_code.co_filename).name for frame, _ in traceback.walk_stack(None)}
        if "param_and_grad_buffer.py" not in files:
            self.moved["loss.py" in files, kernel] += size

    def instead_of_compile(self, formula: Callable[..., Any], real: Any = torch.compile, **options: Any) -> Any:
        def run(*arguments: Any) -> Any:
            with _disable_current_modes():
                name = inspect.getclosurevars(formula).nonlocals.get("formula", formula).__name__
                shapes = (each.shape if torch.is_tensor(each) else each for each in arguments)
                if (key := (formula, *shapes)) not in self._sizes:
                    self._sizes[key] = _scheduled_bytes(real(_traced(formula, arguments), **options), arguments)
                self.note(name if name == formula.__name__ else f"{name}, backward", self._sizes[key])
                results = formula(*tree_map_only(torch.Tensor, lambda each: _like(each, "meta"), arguments))
            return tree_map_only(torch.Tensor, lambda each: _like(each, CUDA), results)

        return run


def _stored_bytes(tensor: Any) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if torch.is_tensor(tensor) and tensor.is_cuda else 0


def _like(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _traced(formula: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Return the formula as operators on its tensors alone. It is traced on CPU, as autograd would want a driver."""

    def of_tensors(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        return formula(*(next(given) if torch.is_tensor(each) else each for each in arguments))

    tensors = [_like(each, "cpu") for each in arguments if torch.is_tensor(each)]
    module = make_fx(of_tensors, tracing_mode="symbolic")(*tensors)
    for node in module.graph.nodes:
        node.kwargs = tree_map_only(torch.device, lambda _: CUDA, dict(node.kwargs))
    module.recompile()
    return module


class _Scheduled(BaseException):
    """Leaves the compiler before it needs a driver."""


def _scheduled_bytes(kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
    def count(graph: GraphLowering) -> None:
        graph.init_wrapper_code()
        graph._update_scheduler()
        raise _Scheduled(sum(node.get_read_write_buffers_sizes() for node in graph.scheduler.nodes))

    with FakeTensorMode():
        tensors = [_like(each, CUDA) for each in arguments if torch.is_tensor(each)]
    for each in tensors:
        if each.ndim > 1:
            torch._dynamo.mark_dynamic(each, 0)
    with (
        mock.patch("torch.cuda._get_device_properties", lambda device: _H100, create=True),
        mock.patch("torch.cuda.device_count", lambda: 1),
        mock.patch("torch._inductor.compile_fx._check_triton_bf16_support"),
        mock.patch("torch.Generator", torch._C.Generator),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch.object(GraphLowering, "codegen", count),
        torch._inductor.config.patch(force_disable_caches=True, joint_graph_constant_folding=False),
    ):
        try:
            kernel(*tensors)
        except _Scheduled as scheduled:
            return scheduled.args[0]
    raise AssertionError("nothing was compiled")


def step_traffic(recipe: str, layers: int, fuses: bool) -> Counter[tuple[bool, str]]:
    """Of one text-only sample, half of whose tokens are supervised."""
    with tempfile.TemporaryDirectory() as folder:
        data = write_jsonl(Path(folder, "row.jsonl"), [chat("q" * (TOKENS // 2 - 21), "a" * (TOKENS // 2 - 1))])
        words = "parallel=single freeze=none peft=none train.global_batch=1 train.recompute=none train.precision=bf16"
        job = make_job(f"recipe={recipe}", f"data.train={data}", f"data.seq_length={TOKENS}", *words.split())
        architecture = copy.deepcopy(job.config.model.architecture)
        architecture["text_config"]["num_hidden_layers"] = layers
        architecture["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": []}
        job = job_of(with_keys(job.config, {"model.pretrained": None, "model.architecture": architecture}), job.task)

        def step(grid: Any, gpu: Any) -> Counter[tuple[bool, str]]:
            engine, traffic = Engine(job, grid, None, StepFunctions()), Traffic()
            engine.fuses = fuses
            engine.prepare_training()
            batches = next(iter(training_data(job).train_dataloader())).micro_batches
            assert batches[0].token_count > 0.995 * TOKENS, batches[0].token_count
            with mock.patch("torch.compile", traffic.instead_of_compile), traffic:
                engine.accumulate_gradients(batches)
            return traffic.moved

        return on_fake_gpu(job, step)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for fuses in (False, True):
        layer = step_traffic("qwen3_vl_8b", 3, fuses) - step_traffic("qwen3_vl_8b", 2, fuses)
        parts = {
            "A layer of qwen3_vl_8b": (False, layer),
            "The loss of qwen3_vl_2b": (True, step_traffic("qwen3_vl_2b", 1, fuses)),
        }
        for title, (in_loss, moved) in parts.items():
            own = Counter({kernel: size for (of_loss, kernel), size in moved.items() if of_loss == in_loss})
            print(f"{title}, {'fused' if fuses else 'plain'}: {own.total() / 1e9:.2f} GB")
            for kernel, size in own.most_common():
                if size > 0.005 * own.total():
                    print(f"  {size / 1e9:6.2f}  {kernel}")


if __name__ == "__main__":
    main()
