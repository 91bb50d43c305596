"""The modules of `specs/sandwich.py`, under either backend.

What layers hand to later ones beside the stream is one tensor, `carried`: their own inputs, then shared keys and
values. It travels as `context`, whose gradient Megatron's recompute keeps, and between pipeline chunks as further
channels of the stream.
"""

import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig

from vlmkit.data.batch import PackedBatch
from vlmkit.nn.attention import PackedAttention, SequenceContext, Sight
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.elementwise import Activation, RMSNorm, activate_gated, normalized, rms_norm
from vlmkit.nn.fusion import fused, is_fusing
from vlmkit.nn.layers import RemakingLayer
from vlmkit.nn.linear import linear, remade_by
from vlmkit.nn.moe import RowBalancedRouter, ShardedMoELayer
from vlmkit.nn.rotary import Rotation, rotated, text_rotation
from vlmkit.parallel.band import Band
from vlmkit.parallel.groups import Grid, sum_whole_parameters, tag
from vlmkit.parallel.sequence import context_shards, take
from vlmkit.specs.sandwich import BOUNDS, LayerInputs, NormedAttention, SandwichDecoder, SandwichLayer


def unscaling(rotation: Rotation, head_dim: int) -> Rotation:
    """Every kernel divides the scores by the root of the head size. This turn makes up for that, at no cost."""
    gain = head_dim**0.25
    return replace(rotation, cos=rotation.cos * gain, sin=rotation.sin * gain)


def sights_of(decoder: SandwichDecoder, batch: PackedBatch, grid: Grid, skips: bool) -> dict[Any, Sight]:
    """For each kind of attention. With `skips`, those that make no keys take only the rows that the loss reads."""
    positions, sights, made = take(batch.positions, context_shards(grid), grid), {}, dict[Any, Sight]()
    for spec in {layer.mixer for layer in decoder.stack}:
        assert spec.own_rotary
        reads = skips and spec.reuses_keys
        if (kind := (spec.own_rotary, spec.head_dim, spec.window, spec.two_way_images, reads)) not in made:
            own = positions[batch.supervised.index] if reads else positions
            rotation = text_rotation(spec.own_rotary, spec.head_dim, own)
            images = batch.image_slots.runs if spec.two_way_images else ()
            band = Band.over(batch, spec.window, batch.supervised.runs if reads else None, images)
            made[kind] = Sight(unscaling(rotation, spec.head_dim), band)
        sights[spec] = made[kind]
    return sights


def _norm(options: BuildOptions, config: TransformerConfig, width: int | None = None) -> torch.nn.Module:
    return options.backend.norm(config=config, hidden_size=width or config.hidden_size, eps=config.layernorm_epsilon)


class HeadNorm(RMSNorm):
    """Norms and turns [tokens, heads, size], in one kernel where they are fused."""

    def __init__(self, config: TransformerConfig, size: int) -> None:
        super().__init__(size, config.layernorm_epsilon, dtype=config.params_dtype)
        sum_whole_parameters(self)  # Each tensor rank has other queries.

    def forward(self, heads: torch.Tensor, rotation: Rotation) -> torch.Tensor:  # type: ignore[override]
        if is_fusing():
            return _turned_heads(heads, self.weight, self.eps, rotation.cos, rotation.sin)
        return rotation(_in_parts(super().forward(heads), rotation.cos)).flatten(2)


def _in_parts(heads: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """The tower's table is [patches, 1, axes, pairs]: each axis has a part of a head, and pairs channels within it."""
    return heads.unflatten(2, (*table.shape[2:-1], 2 * table.shape[-1]))


@fused
def _turned_heads(
    heads: torch.Tensor, weight: torch.Tensor, eps: float, cos: torch.Tensor, sin: torch.Tensor
) -> torch.Tensor:
    return rotated(_in_parts(normalized(heads, weight, eps), cos), cos, sin, False).flatten(2).to(heads.dtype)


class AddingNorm(RMSNorm):
    """Norms what a sublayer gives, and adds that to the stream."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.hidden_size, config.layernorm_epsilon, dtype=config.params_dtype)
        tag(self.weight, sequence_parallel=config.sequence_parallel)

    def forward(  # type: ignore[override]
        self, output: torch.Tensor, stream: torch.Tensor, scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        if is_fusing():
            return _normed_and_added(output, self.weight, self.eps, stream, scale)
        total = stream + super().forward(output)
        return total if scale is None else total.mul_(scale)


@fused
def _normed_and_added(
    output: torch.Tensor, weight: torch.Tensor, eps: float, stream: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor:
    total = stream + normalized(output, weight, eps)
    return (total if scale is None else total * scale).to(stream.dtype)


def _split_linear(kind: Any, config: TransformerConfig, group: Any, inputs: int, outputs: int, **side: bool) -> Any:
    common = {"init_method": config.init_method, "bias": False, "skip_bias_add": False, "is_expert": False}
    return kind(inputs, outputs, config=config, tp_group=group, **common, **side)


class WholeLinear(torch.nn.Module):
    """Too narrow to split. Each tensor rank applies all of it to its rows of the stream."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        tag(self.weight, sequence_parallel=config.sequence_parallel)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self.weight)


def _clipped(values: torch.Tensor, least: torch.Tensor, most: torch.Tensor) -> torch.Tensor:
    return (_fused_clamp if is_fusing() else torch.clamp)(values, least, most)


@fused
def _fused_clamp(values: torch.Tensor, least: torch.Tensor, most: torch.Tensor) -> torch.Tensor:
    return values.clamp(least, most)


class ClippedLinear(MegatronModule):
    def __init__(self, config: TransformerConfig, inner: Any, group: Any) -> None:
        super().__init__(config)
        self.tp_group, self.linear = group, inner
        for name in BOUNDS:
            self.register_parameter(name, torch.nn.Parameter(torch.empty(1, dtype=config.params_dtype)))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        bounds = self.input_min, self.input_max
        inputs = remade_by(_clipped(inputs, *bounds), _clipped, inputs, *bounds)
        return _clipped(self.linear(inputs)[0], self.output_min, self.output_max)


class ClippedLinears(MegatronModule):
    """Stands for one linear that joins several, each of which has other bounds."""

    def __init__(self, config: TransformerConfig, linears: Iterable[Any], group: Any) -> None:
        super().__init__(config)
        self.tp_group = group
        for number, inner in enumerate(linears):
            self.add_module(str(number), ClippedLinear(config, inner, group))

    def forward(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        return [each(inputs) for each in self.children()]


def _linear_pair(
    options: BuildOptions, config: TransformerConfig, group: Any, outputs: Sequence[int], clipped: bool
) -> tuple[Any, Any]:
    """Return the linear from the stream to `outputs`, and the one back from the first of those."""
    backend, width = options.backend, config.hidden_size
    back = _split_linear(backend.row_linear, config, group, outputs[0], width, input_is_parallel=True)
    if not clipped:
        kind = backend.norm_and_column_linear or backend.column_linear
        return _split_linear(kind, config, group, width, sum(outputs), gather_output=False), back
    each = (_split_linear(backend.column_linear, config, group, width, size, gather_output=False) for size in outputs)
    return ClippedLinears(config, each, group), ClippedLinears(config, [back], group)


class ClippedMLP(MegatronModule):
    def __init__(
        self, ffn: int, function: Activation, options: BuildOptions, config: TransformerConfig, **details: Any
    ) -> None:
        super().__init__(config)
        self.function, self.tp_group = function, details["pg_collection"].tp
        self.linear_fc1, self.linear_fc2 = _linear_pair(options, config, self.tp_group, (ffn, ffn), clipped=True)

    def forward(self, hidden: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        return self.linear_fc2(activate_gated(self.function, torch.cat(self.linear_fc1(hidden), dim=-1)))[0], None


class NormedSelfAttention(MegatronModule):
    def __init__(
        self, spec: NormedAttention, options: BuildOptions, config: TransformerConfig, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.spec, self.tp_group = spec, pg_collection.tp
        self.linear_qkv, output = _linear_pair(options, config, self.tp_group, spec.outputs, spec.clipped)
        self.q_layernorm = HeadNorm(config, spec.head_dim)
        if not spec.reuses_keys:
            self.k_layernorm = HeadNorm(config, spec.head_dim)
        own = copy.copy(config)
        own.num_query_groups, own.kv_channels = max(spec.kv_heads, self.tp_group.size()), spec.head_dim
        kernel = options.backend.attention_kernel
        self.core_attention = PackedAttention(spec, kernel, config=own, pg_collection=pg_collection)
        self.linear_proj = output

    def forward(
        self, hidden: torch.Tensor, keys: Sequence[torch.Tensor], context: SequenceContext
    ) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        """`keys` is the shared keys and values, if it reuses those. It also returns the ones that it attended to."""
        sight = context.sights.get(self.spec)
        rotation = sight.rotation if sight else context.rotation
        assert rotation
        query, *projected = self._project(hidden)
        if projected:
            value = rms_norm(projected[-1], None, self.config.layernorm_epsilon)
            keys = self.k_layernorm(projected[0], rotation), value
        attended = self.core_attention(self.q_layernorm(query, rotation), *keys, packed_seq_params=context)
        return self.linear_proj(attended.flatten(1).unsqueeze(1))[0], keys

    def _project(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        """Return [tokens, heads, size] for each of the spec's `outputs`."""
        spec, parts = self.spec, self.linear_qkv(hidden)
        if not spec.clipped:
            groups = parts[0].unflatten(-1, (spec.groups // self.tp_group.size(), -1))
            parts = groups.split([size // spec.groups for size in spec.outputs], dim=-1)
        return [self._whole_heads(part) for part in parts]

    def _whole_heads(self, part: torch.Tensor) -> torch.Tensor:
        size, channels, group = self.spec.head_dim, part.shape[1:].numel(), self.tp_group
        if channels < size:  # Neighbouring ranks have the rest of the head.
            ranks = size // channels
            of_all = tensor_parallel.gather_from_sequence_parallel_region(part.flatten(1).unsqueeze(0), group=group)
            part = of_all.unflatten(0, (-1, ranks))[group.rank() // ranks].transpose(0, 1)
        return part.reshape(len(part), max(1, channels // size), size)


class ScaledRouter(RowBalancedRouter):
    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.scale = torch.nn.Parameter(torch.empty(config.hidden_size, dtype=config.params_dtype))
        self.expert_scales = torch.nn.Parameter(torch.empty(self.num_experts, dtype=config.params_dtype))

    def gating(self, hidden: torch.Tensor) -> torch.Tensor:
        return super().gating(rms_norm(hidden, self.scale, self.config.layernorm_epsilon)) * len(self.scale) ** -0.5

    def routing(self, logits: torch.Tensor, **details: Any) -> tuple[torch.Tensor, torch.Tensor]:
        weights, chosen = super().routing(logits, **details)
        return weights * self.expert_scales, chosen


class NormedMoELayer(ShardedMoELayer):
    """It takes the stream as it is, since the router, the experts and the shared MLP each have their own norm."""

    def __init__(self, options: BuildOptions, **details: Any) -> None:
        super().__init__(**details)
        self.before_experts, self.after_experts = _norm(options, self.config), _norm(options, self.config)
        self.before_shared, self.after_shared = _norm(options, self.config), _norm(options, self.config)
        sum_whole_parameters(self)

    def shared_experts_compute(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.after_shared(super().shared_experts_compute(self.before_shared(hidden)))

    def preprocess(self, hidden: torch.Tensor, *details: Any, **options: Any) -> Any:
        return super().preprocess(self.before_experts(hidden), *details, **options)

    def postprocess(self, output: torch.Tensor, of_shared: torch.Tensor) -> torch.Tensor:
        return self.after_experts(super().postprocess(output, None)) + of_shared


class PerLayerInputs(MegatronModule):
    def __init__(self, config: TransformerConfig, spec: LayerInputs, options: BuildOptions) -> None:
        super().__init__(config)
        self.spec, self.grid, self.tp_group = spec, options.grid, options.grid.decoder.tp
        width = config.num_layers * spec.width
        self.projection = WholeLinear(config, config.hidden_size, width)
        self.norm = _norm(options, config, spec.width)
        self.table = tensor_parallel.VocabParallelEmbedding(
            spec.vocab,
            width,
            init_method=config.init_method,
            reduce_scatter_embeddings=config.sequence_parallel,
            config=config,
            tp_group=self.tp_group,
        )
        if self.tp_group.size() == 1:
            self.table.forward = lambda ids: self.grid.accelerator.look_up(ids, self.table.weight)

    def forward(self, embedded: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """Return [this rank's rows, 1, layers x width]."""
        spec, grid = self.spec, self.grid
        ids = take(batch.tokens.index_fill(0, batch.image_slots.index, spec.pad), context_shards(grid), grid)
        found = self.table(ids.unsqueeze(0)).view(len(embedded), 1, -1)
        if found.requires_grad:
            is_pad = (ids == spec.pad).view(-1, len(embedded), 1, 1)[self.tp_group.rank() if grid.layout.sp else 0]
            found.register_hook(lambda gradient: gradient.masked_fill(is_pad, 0))
        projected = self.projection(embedded) * self.config.hidden_size**-0.5
        normed = self.norm(projected.unflatten(-1, (-1, spec.width))).flatten(2)
        return torch.add(normed, found, alpha=spec.width**0.5) * 0.5**0.5


class SandwichedLayer(RemakingLayer):
    def __init__(
        self, spec: SandwichLayer, options: BuildOptions, gating: Activation, skips: bool, **details: Any
    ) -> None:
        """With `skips`, it passes over the rows that the loss does not read, from as early as it can."""
        super().__init__(**details)
        self.spec, self.layout, self.gating, self.skips, config = spec, options.grid.layout, gating, skips, self.config
        chunk_ends = itertools.accumulate(self.layout.stage_layers)
        self.hands_over = self.layer_number in chunk_ends
        self.after_attention, self.after_mlp = AddingNorm(config), AddingNorm(config)
        if spec.inputs:
            self.input_gate = WholeLinear(config, config.hidden_size, spec.inputs.width)
            self.input_projection = WholeLinear(config, spec.inputs.width, config.hidden_size)
            self.after_input = AddingNorm(config)
        self.output_scale = torch.nn.Parameter(torch.empty(1, dtype=config.params_dtype)) if spec.scaled else None

    def forward(
        self, stream: torch.Tensor, *, context: torch.Tensor | None, packed_seq_params: SequenceContext, **unused: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        spec, width, carried, own_input = self.spec, self.config.hidden_size, context, None
        if stream.shape[2] > width:
            stream, carried = stream.split([width, stream.shape[2] - width], dim=2)
            stream = stream.contiguous()
        if spec.inputs and carried is not None:
            own_input, carried = carried.split([spec.inputs.width, carried.shape[2] - spec.inputs.width], dim=2)
        rows = packed_seq_params.read_rows if self.skips else None

        def read(whole: torch.Tensor) -> torch.Tensor:
            return whole if rows is None else whole.index_select(0, rows)

        if spec.mixer.reuses_keys:
            hidden, _ = self._attend(read(stream), self._shared_keys(carried), packed_seq_params)
        else:
            hidden, keys = self._attend(stream, (), packed_seq_params)
            hidden = read(hidden)
            if spec.mixer.shared_keys:
                parts = [*([] if carried is None else [carried]), *(each.reshape(len(stream), 1, -1) for each in keys)]
                carried = torch.cat(parts, dim=2)
        inner = self._run_mlp(self.pre_mlp_layernorm(hidden), hidden, None, None, packed_seq_params=packed_seq_params)
        hidden = self.after_mlp(inner[0], hidden, None if spec.inputs else self.output_scale)
        if own_input is not None:
            gated = activate_gated(self.gating, torch.cat([self.input_gate(hidden), read(own_input)], dim=2))
            hidden = self.after_input(self.input_projection(gated), hidden, self.output_scale)
        if rows is not None:
            hidden = torch.zeros_like(stream).index_add_(0, rows, hidden)
        if carried is None or self.layer_number == self.config.num_layers:
            return hidden, None
        return (torch.cat([hidden, carried], dim=2), None) if self.hands_over else (hidden, carried)

    def _attend(
        self, hidden: torch.Tensor, keys: Sequence[torch.Tensor], context: SequenceContext
    ) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        attended, keys = self.self_attention(self.input_layernorm(hidden), keys, context)
        return self.after_attention(attended, hidden), keys

    def _shared_keys(self, carried: torch.Tensor | None) -> list[torch.Tensor]:
        spec, layout = self.spec.mixer, self.layout
        assert carried is not None and spec.shared_keys
        end = carried.shape[2] - sum(later.carried_width(layout) for later in spec.shared_keys.followed_by)
        both = carried[:, :, end - spec.key_shape.carried_width(layout) : end]
        return [each.reshape(-1, max(1, spec.kv_heads // layout.tp), spec.head_dim) for each in both.chunk(2, dim=2)]
