"""A rank's routed experts as two grouped matrix products."""

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import MegatronModule, TransformerConfig

from vlmkit.nn.activations import swiglu
from vlmkit.nn.linear import linear
from vlmkit.parallel.replicas import tag


class GroupedExperts(MegatronModule):
    def __init__(self, count: int, config: TransformerConfig, *, pg_collection: Any, name: str | None = None) -> None:
        super().__init__(config)
        self.groups = pg_collection
        ffn, hidden = config.moe_ffn_hidden_size // pg_collection.expt_tp.size(), config.hidden_size
        self.gate_up = torch.nn.Parameter(torch.empty(count, 2 * ffn, hidden, dtype=config.params_dtype))
        self.down = torch.nn.Parameter(torch.empty(count, hidden, ffn, dtype=config.params_dtype))
        placed_like_dense = pg_collection.ep.size() == 1 and pg_collection.expt_tp.size() == pg_collection.tp.size()
        for parameter, axis in ((self.gate_up, 1), (self.down, 2)):
            set_tensor_model_parallel_attributes(parameter, True, axis, 1)
            tag(parameter, allreduce=placed_like_dense)
        self.adapters = torch.nn.ModuleDict()

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        """`tokens` is sorted by expert, with `counts` for each and one routing weight per token."""
        ends = counts.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        weights = weights.unsqueeze(1)
        if self.config.moe_apply_probs_on_input:
            tokens = (tokens * weights).to(tokens.dtype)
        gate_up = self._project("gate_up", tokens, ends)
        return self._project(
            "down", swiglu(gate_up, None if self.config.moe_apply_probs_on_input else weights), ends
        ), None

    def _project(self, matrices: str, tokens: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        output = linear(tokens, getattr(self, matrices), ends=ends)
        return self.adapters[matrices](tokens, output, ends) if matrices in self.adapters else output

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """The keys and global shapes of Transformer Engine's grouped experts."""
        ep, etp, count = self.groups.ep, self.groups.expt_tp, len(self.down)
        replica = (0, 0, self.groups.expt_dp.rank())

        def gates_and_ups(key: str, stacked: torch.Tensor, replica_id: Any, _: Any) -> list[ShardedTensor]:
            return [
                ShardedTensor.from_rank_offsets(
                    key,
                    matrix.unsqueeze(0),
                    (0, ep.rank() * count + expert, ep.size() * count),
                    (1, half * etp.size() + etp.rank(), 2 * etp.size()),
                    replica_id=replica_id,
                )
                for expert in range(count)
                for half, matrix in enumerate(stacked[expert].chunk(2))
            ]

        def merge(matrices: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat(matrices).view_as(self.gate_up)

        fc1, fc2 = f"{prefix}experts.linear_fc1.weight", f"{prefix}experts.linear_fc2.weight"
        place = (0, ep.rank(), ep.size()), (2, etp.rank(), etp.size())
        return {
            f"{prefix}gate_up": ShardedTensorFactory(fc1, self.gate_up, gates_and_ups, merge, replica),
            f"{prefix}down": ShardedTensor.from_rank_offsets(fc2, self.down, *place, replica_id=replica),
        }
