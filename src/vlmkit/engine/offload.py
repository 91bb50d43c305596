"""AdamW whose master weights and moments lie in host memory (`optim.offload`)."""

from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig
from torch.optim.adamw import adamw

MOMENTS = ("exp_avg", "exp_avg_sq")


class WithoutMasters(OptimizerConfig):
    """Megatron then hands the inner optimizer each shard as it is, with its fp32 gradient as `decoupled_grad`."""

    use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True


class HostAdamW(torch.optim.AdamW):
    """One tensor at a time, its gradient comes to the host and its new values go back."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups)
        shards = (shard for group in groups for shard in group["params"])
        self.masters = {shard: shard.detach().cpu().to(torch.float32, copy=True) for shard in shards}
        for master in self.masters.values():
            self.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
            self.state[master]["step"] = master.new_zeros(())

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps")}
            settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
            for shard in group["params"]:
                state, gradient = self.state[master := self.masters[shard]], shard.decoupled_grad.cpu()
                means, squares = ([state[name]] for name in MOMENTS)
                adamw([master], [gradient], means, squares, [], [state["step"]], fused=True, **settings)
                shard.copy_(master)
