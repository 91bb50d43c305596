"""A mixture of experts, with a router loss that ignores micro-batch size, padding and layout."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

from vlmkit.nn.attention import DecoderContext
from vlmkit.nn.elementwise import activate_gated
from vlmkit.nn.fusion import fused
from vlmkit.nn.linear import linear
from vlmkit.nn.rows import copied_rows, summed_rows
from vlmkit.parallel.groups import sum_whole_parameters, tag


class RowBalancedRouter(TopKRouter):
    pinned = False  # Route by token id alone, so that two runs in low precision make the same choices.

    def routing(
        self, logits: torch.Tensor, *, packed_seq_params: DecoderContext, **_: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        context, config = packed_seq_params, self.config
        logits = logits.view(-1, self.num_experts)
        pinned = None
        if self.pinned:
            choices = self.layer_number + torch.arange(self.topk, device=logits.device)
            pinned = (context.routed_tokens.unsqueeze(1) + choices) % self.num_experts
        weights, chosen = moe_utils.topk_routing_with_score_function(
            logits, self.topk, score_function=self.score_function, precomputed_indices=pinned
        )
        if self.training:
            loss = self._balance_loss(logits, chosen, context) * context.router_loss_scale
            context.router_losses[self.layer_number] = loss.detach()
            if config.moe_aux_loss_coeff:
                weights = moe_utils.MoEAuxLossAutoScaler.apply(weights, loss * config.moe_aux_loss_coeff)
        if config.moe_expert_capacity_factor is None:
            return weights, chosen
        # Capacity goes to the largest weights, so padding comes last.
        is_real = context.routed_row_ids < len(context.row_tokens)
        return moe_utils.apply_router_token_dropping(
            weights * is_real.unsqueeze(1),
            chosen,
            self.topk,
            config.moe_expert_capacity_factor,
            pad_to_capacity=config.moe_pad_expert_input_to_capacity,
        )

    def _balance_loss(self, logits: torch.Tensor, chosen: torch.Tensor, context: DecoderContext) -> torch.Tensor:
        """Return this rank's part of the sum over rows of tokens x the row's Switch loss, which is 1 if balanced."""
        rows = context.routed_row_ids
        counts = torch.zeros(len(context.row_tokens) + 1, self.num_experts, device=logits.device)
        counts.index_add_(0, rows, chosen.float())
        if self.tp_cp_group.size() > 1:
            dist.all_reduce(counts, group=self.tp_cp_group)
        context.expert_tokens[self.layer_number] = counts[:-1].sum(dim=0)
        counts[:-1] /= context.row_tokens.clamp(min=1).unsqueeze(1)
        counts[-1].zero_()  # Padding.
        scores = moe_utils.compute_normalized_router_scores(logits, self.score_function)
        return (scores * counts.index_select(0, rows)).sum() * (self.num_experts / self.topk)


class OrderedDispatcher(MoEAlltoAllTokenDispatcher):
    """Adds up a token's experts, and the gradients of its copies, in fp32 and in the experts' order."""

    @property
    def is_local(self) -> bool:
        """With every expert here, the rows are in order after one copy, and the host need not know their counts."""
        return self.ep_size * self.tp_size == 1 and self.config.moe_expert_capacity_factor is None

    def dispatch_postprocess(self, rows: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (rows, self.tokens_per_expert, weights) if self.is_local else super().dispatch_postprocess(rows, weights)

    def combine_preprocess(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.is_local else super().combine_preprocess(rows)

    def _maybe_dtoh_and_synchronize(self, point: str, counts: torch.Tensor) -> torch.Tensor:
        return counts if self.is_local else super()._maybe_dtoh_and_synchronize(point, counts)

    def dispatch_preprocess(
        self, hidden_states: torch.Tensor, routing_map: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Megatron works out the order, for which one channel is enough.
        _, weights = super().dispatch_preprocess(hidden_states.detach()[..., :1], routing_map, probs)
        self.hidden_shape = hidden_states.shape
        return copied_rows(hidden_states.flatten(0, -2), self.reversed_local_input_permutation_mapping), weights

    def combine_postprocess(self, rows: torch.Tensor) -> torch.Tensor:
        self.probs = None  # Or it would keep this micro-batch's graph.
        tokens = self.hidden_shape[:-1].numel()
        return summed_rows(rows, self.reversed_local_input_permutation_mapping, tokens).view(self.hidden_shape)


class ShardedMoELayer(MoELayer):
    """Megatron's needs sequence parallelism beside tensor parallelism. Where that is off, this splits the tokens."""

    def __init__(self, *, config: TransformerConfig, submodules: MoESubmodules, **options: Any) -> None:
        splits_tokens = config.tensor_model_parallel_size > 1 and not config.sequence_parallel
        if splits_tokens:
            config = copy.copy(config)
            config.sequence_parallel = True
        super().__init__(config=config, submodules=submodules, **options)
        self.token_dispatcher = OrderedDispatcher(
            self.num_local_experts, self.local_expert_indices, config, options["pg_collection"]
        )
        self.splits_tokens = splits_tokens
        sum_whole_parameters(self)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
        if not self.splits_tokens:
            return super().forward(hidden_states, *args, **kwargs)
        own = tensor_parallel.scatter_to_sequence_parallel_region(hidden_states, group=self.tp_group)
        output, _ = super().forward(own, *args, **kwargs)
        return tensor_parallel.gather_from_sequence_parallel_region(
            output, tensor_parallel_output_grad=False, group=self.tp_group
        ), None


@fused
def _weighed(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (rows * weights).to(rows.dtype)


class GroupedExperts(MegatronModule):
    def __init__(self, count: int, config: TransformerConfig, *, pg_collection: Any, name: str | None = None) -> None:
        super().__init__(config)
        self.groups = pg_collection
        ffn, hidden = config.moe_ffn_hidden_size // pg_collection.expt_tp.size(), config.hidden_size
        self.gate_up = torch.nn.Parameter(torch.empty(count, 2 * ffn, hidden, dtype=config.params_dtype))
        self.down = torch.nn.Parameter(torch.empty(count, hidden, ffn, dtype=config.params_dtype))
        placed_like_dense = pg_collection.ep.size() == 1 and pg_collection.expt_tp.size() == pg_collection.tp.size()
        for parameter, axis in ((self.gate_up, 1), (self.down, 2)):
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, axis, 1)
            tag(parameter, allreduce=placed_like_dense)
        self.adapters = torch.nn.ModuleDict()

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        """`tokens` is sorted by expert, with `counts` for each and one routing weight per token."""
        ends = counts.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        weights = weights.unsqueeze(1)
        if weighs_input := self.config.moe_apply_probs_on_input:
            tokens = _weighed(tokens, weights)
        gate_up = self._project("gate_up", tokens, ends)
        inner = activate_gated(self.config.activation_func, gate_up, None if weighs_input else weights)
        return self._project("down", inner, ends), None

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
