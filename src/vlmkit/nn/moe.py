"""Megatron's MoE layer and router, with a router loss that ignores micro-batch size, padding and layout."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, scatter_to_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter

from vlmkit.nn.context import DecoderContext
from vlmkit.parallel.replicas import sum_whole_parameters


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


class ShardedMoELayer(MoELayer):
    """Megatron's needs sequence parallelism beside tensor parallelism. Where that is off, this splits the tokens."""

    def __init__(self, *, config: TransformerConfig, submodules: MoESubmodules, **options: Any) -> None:
        splits_tokens = config.tensor_model_parallel_size > 1 and not config.sequence_parallel
        if splits_tokens:
            config = copy.copy(config)
            config.sequence_parallel = True
        super().__init__(config=config, submodules=submodules, **options)
        self.splits_tokens = splits_tokens
        sum_whole_parameters(self)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
        if not self.splits_tokens:
            return super().forward(hidden_states, *args, **kwargs)
        own = scatter_to_sequence_parallel_region(hidden_states, group=self.tp_group)
        output, _ = super().forward(own, *args, **kwargs)
        return gather_from_sequence_parallel_region(
            output, tensor_parallel_output_grad=False, group=self.tp_group
        ), None
