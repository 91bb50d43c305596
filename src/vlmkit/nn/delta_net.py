"""The gated delta net, as the `self_attention` of Megatron's layer. Megatron's own cannot pack without a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

from vlmkit.data.batch import Segments
from vlmkit.nn.attention import SequenceContext
from vlmkit.nn.backend import Backend
from vlmkit.nn.cache import Cache
from vlmkit.nn.delta_rule import DeltaInputs, delta_rule, delta_step
from vlmkit.nn.elementwise import gated_rms_norm
from vlmkit.nn.rows import copied_rows
from vlmkit.parallel.groups import tag
from vlmkit.parallel.sequence import heads_to_tokens, own_heads, to_own_heads
from vlmkit.specs.delta_net import DeltaNet

_SPLIT = ("taps", "log_rate", "step_bias")


class GatedDeltaNet(MegatronModule):
    """As for attention, context ranks trade their tokens for a share of the key heads."""

    def __init__(
        self, spec: DeltaNet, backend: Backend, config: TransformerConfig, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.spec, self.tp_group, self.context_group = spec, pg_collection.tp, pg_collection.cp
        self.heads, dtype = spec.heads // self.tp_group.size(), config.params_dtype
        self.taps = torch.nn.Parameter(torch.empty(self.heads * sum(spec.convolved), spec.taps, dtype=dtype))
        self.log_rate = torch.nn.Parameter(torch.empty(self.heads * spec.served, dtype=dtype))
        self.step_bias = torch.nn.Parameter(torch.empty(self.heads * spec.served, dtype=dtype))
        self.gain = torch.nn.Parameter(torch.empty(spec.value_dim, dtype=dtype))
        for name in _SPLIT:
            tensor_parallel.set_tensor_model_parallel_attributes(getattr(self, name), True, 0, 1)
        tag(self.gain, sum_gradients_across_tp_domain=True)  # Each tensor rank applies it to other heads.
        linear = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": False}
        linear |= {"is_expert": False, "tp_group": self.tp_group}
        with_norm, projected = backend.norm_and_column_linear or backend.column_linear, sum(map(sum, spec.projected))
        self.in_proj = with_norm(config.hidden_size, spec.heads * projected, gather_output=False, **linear)
        values = spec.value_heads * spec.value_dim
        self.out_proj = backend.row_linear(values, config.hidden_size, input_is_parallel=True, **linear)

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: SequenceContext, **_: Any) -> Any:
        spec, group, context = self.spec, self.context_group, packed_seq_params
        projected = self.in_proj(hidden)[0].squeeze(1).unflatten(1, (self.heads, -1))
        *parts, gate = projected.split(list(map(sum, spec.projected)), dim=2)
        mixed, rate, step = to_own_heads(parts, group)
        taps, log_rate, step_bias = (
            own_heads(getattr(self, name).unflatten(0, (self.heads, -1)), group) for name in _SPLIT
        )
        decay = -log_rate.float().exp() * F.softplus(step.float() + step_bias)
        inputs = DeltaInputs(mixed, rate, decay, taps, spec.key_dim)
        if context.cache:
            output = self._remembering(inputs, context.segments, context.cache)
        elif forks := context.forks:  # Each answer needs the prompt's last state, so the rule alone repeats the prompt.
            mixed, rate, decay = (copied_rows(each, forks.source) for each in (mixed, rate, decay))
            output, _states = delta_rule(inputs._replace(mixed=mixed, rate=rate, decay=decay), forks.apart)
            output = output.index_select(0, forks.places)
        else:
            output, _states = delta_rule(inputs, context.segments)
        output = heads_to_tokens(output, self.heads * spec.served, group).unflatten(1, (self.heads, -1))
        gated = gated_rms_norm(output, gate.unflatten(2, (spec.served, -1)), self.gain, self.config.layernorm_epsilon)
        return self.out_proj(gated.reshape(len(gated), 1, -1))

    def _remembering(self, inputs: DeltaInputs, samples: Segments, cache: Cache) -> torch.Tensor:
        """An answer keeps each head's state, and the convolution's last few inputs."""
        spec, mixed, live = self.spec, inputs.mixed, len(cache.active)
        shape = (mixed.shape[1] * spec.served, spec.key_dim, spec.value_dim)
        states = cache.state((self, "states"), shape, torch.float32)
        earlier = cache.state((self, "inputs"), (*mixed.shape[1:], spec.taps - 1), mixed.dtype)
        if cache.is_step:
            newest = inputs._replace(mixed=mixed[:live], rate=inputs.rate[:live], decay=inputs.decay[:live])
            return F.pad(delta_step(newest, earlier, states), (0, 0, 0, 0, 0, len(mixed) - live))
        output, last_states = delta_rule(inputs, samples, keeps_states=True)
        assert last_states is not None
        states.copy_(last_states[:live])
        for slot, end, length in zip(earlier, cache.ends.tolist(), cache.active.tolist(), strict=True):
            count = min(length, spec.taps - 1)
            slot[..., spec.taps - 1 - count :] = mixed[end + 1 - count : end + 1].movedim(0, -1)
        return output

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """Megatron would take a module's own parameters for whole ones."""
        state, own = (
            super().sharded_state_dict(prefix, sharded_offsets, metadata),
            {n: getattr(self, n) for n in _SPLIT},
        )
        axes = dict.fromkeys(_SPLIT, 0)
        return state | make_sharded_tensors_for_checkpoint(own, prefix, axes, sharded_offsets)
