"""Megatron's distributed AdamW, in the shape that Lightning expects, with its state as placed tensors."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer, get_standard_config_overrides
from megatron.core.optimizer.optimizer_config import ParamKey

from vlmkit.config.schema import OptimConfig
from vlmkit.engine.offload import MOMENTS, HostAdamW, WithoutMasters
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.parallel.groups import tag
from vlmkit.weights.placement import Placed
from vlmkit.weights.table import Weight

_DEFAULT_FLOOR = 0.1
_CLIP_EPS = 1e-6


def rate_factor(optim: OptimConfig, step: int, steps: int) -> float:
    """Return the share of the peak rate for a step, counted from 1. All parts follow the one curve."""
    warmup = max(1, round(optim.warmup * steps if optim.warmup < 1 else optim.warmup))
    if step <= warmup:
        return step / warmup
    floor = optim.min_lr / optim.lr if optim.min_lr is not None and optim.lr else _DEFAULT_FLOOR
    progress = (step - warmup) / (steps - warmup)
    remaining = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
    return floor + (1 - floor) * remaining[optim.schedule]


class _NotFinite(Exception):
    """Leaves Megatron's step between the gradient norm and the update. Its own threshold lets NaN through."""


class ShardedAdamW(torch.optim.Optimizer):
    """Each data-parallel rank holds the state of one stretch of the trainable parameters."""

    def __init__(
        self, chunks: Sequence[Any], parameters: Sequence[Placed], table: Mapping[str, Weight], optim: OptimConfig
    ) -> None:
        self._placed = {placed.local: placed for placed in parameters}
        self._device, dtype = chunks[0].module.grid.device, parameters[0].local.dtype
        config = (WithoutMasters if optim.offload else OptimizerConfig)(
            lr=optim.lr,
            min_lr=0.0,
            weight_decay=optim.weight_decay,
            adam_beta1=optim.beta1,
            adam_beta2=optim.beta2,
            adam_eps=optim.eps,
            clip_grad=0.0,  # Without Transformer Engine, Megatron would clip through a copy of each gradient.
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
        )
        overrides = get_standard_config_overrides(config)  # No weight decay on biases and norms.
        for part, rate in (("vision", optim.vision_lr), ("projector", optim.projector_lr)):
            if rate is not None:
                overrides[ParamKey(attr=f"in_{part}")] = {"max_lr": rate}
        for placed in parameters:
            if placed.key in table:
                tag(placed.local, **{f"in_{table[placed.key].part}": True})
        with accelerator_of(self._device).building_optimizer():
            self.megatron = get_megatron_optimizer(config, list(chunks), overrides, use_gloo_process_groups=False)
        self.megatron.get_grad_norm, self._clip = self._check_and_clip, optim.clip
        # A pipeline stage with nothing to train has only stubs.
        self._shards = [each for each in self.megatron.chained_optimizers if not each.is_stub_optimizer]
        self.megatron.chained_optimizers = self._shards
        for shard in self._shards if optim.offload else ():
            shard.optimizer = HostAdamW(shard.optimizer.param_groups)
        self.param_groups = [group for shard in self._shards for group in shard.optimizer.param_groups]
        self.defaults, self.grad_norm = {"betas": (optim.beta1, optim.beta2)}, 0.0
        self.loss = 0.0  # Of the coming step. There is no update unless both it and the gradient are finite.
        self.updates = 0
        self.state = {}  # type: ignore[assignment]
        for group in self.param_groups:
            group["weight_decay"] = optim.weight_decay * group["wd_mult"]
            if "fused" in group:  # torch's AdamW, which Megatron builds unfused. Transformer Engine's always is.
                group["fused"] = True

    def scale_rates(self, factor: float) -> None:
        for group in self.param_groups:
            group["lr"] = group["max_lr"] * factor

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure:
            closure()
        with contextlib.suppress(_NotFinite):
            self.megatron.step()
            self.updates += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.megatron.zero_grad(set_to_none)

    def _check_and_clip(self) -> float:
        self.grad_norm = self._gradient_norm()
        if not math.isfinite(self.loss + self.grad_norm):
            raise _NotFinite
        held = (getattr(each, "decoupled_grad", each.grad) for each in self.megatron.get_parameters())
        gradients = [each for each in held if each is not None]
        if gradients and 0 < (factor := self._clip / (self.grad_norm + _CLIP_EPS)) < 1:
            torch._foreach_mul_(gradients, factor)
        return self.grad_norm

    def _gradient_norm(self) -> float:
        """Without Transformer Engine, Megatron's own waits for the device once per tensor."""
        gradients = [gradient for shard in self._shards for gradient in shard.get_grads_for_grad_norm()]
        squares = accelerator_of(self._device).squares(gradients) or [torch.zeros((), device=self._device)]
        total = torch.stack(squares).double().sum()
        dist.all_reduce(total)
        return total.sqrt().item()

    def _stretches(self) -> Iterator[tuple[Placed, range, torch.Tensor, Any]]:
        """Yield each parameter that this rank updates part of, that part, its fp32 master and its inner optimizer."""
        for shard in self._shards:
            for parameter, (group, place) in shard.model_param_group_index_map.items():
                entries = shard._get_model_param_range_map(parameter)["param"]
                master = shard.optimizer.param_groups[group]["params"][place]
                if isinstance(shard.optimizer, HostAdamW):
                    master = shard.optimizer.masters[master]
                yield self._placed[parameter], range(entries.start, entries.end), master, shard.optimizer

    def gradients(self) -> list[Placed]:
        """Return the reduced gradients that this rank will apply."""
        return [
            placed.stretch(entries, vars(placed.local)["main_grad"].view(-1)[entries.start : entries.stop])
            for placed, entries, _, _ in self._stretches()
        ]

    def state_tensors(self, of: Callable[[torch.Tensor], bool] = lambda parameter: True) -> list[Placed]:
        """The keys and shapes of Megatron's `fully_reshardable` format, whose own code gathers it all on each rank."""
        tensors = []
        for placed, entries, master, inner in self._stretches():
            if not of(placed.local):
                continue
            state = inner.state[master]
            state.update({name: torch.zeros_like(master) for name in MOMENTS if name not in state})
            for name, values in {"param": master, **{name: state[name] for name in MOMENTS}}.items():
                tensors.append(placed.stretch(entries, values, f"optimizer.state.{name}."))
        return tensors

    def set_steps_taken(self, steps: int) -> None:
        """Adam's bias correction counts by parameter in torch, and by group in Transformer Engine."""
        self.updates = steps
        for _, _, master, inner in self._stretches():
            if isinstance(inner, torch.optim.AdamW):
                inner.state[master]["step"] = torch.tensor(float(steps), device=master.device)
        for group in self.param_groups:
            if "fused" not in group:
                group["step"] = steps
