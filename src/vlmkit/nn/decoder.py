"""The language model: Megatron's embedding and block, and our output layer. One instance is one pipeline chunk."""

import functools
from typing import Any

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules

from vlmkit.data.batch import PackedBatch
from vlmkit.nn.attention import CrossView, DecoderContext
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.builders import layer_module
from vlmkit.nn.cache import Cache
from vlmkit.nn.layers import DeepStackLayer, LastLayer, block_input
from vlmkit.nn.loss import Head, OutputLayer
from vlmkit.nn.rotary import text_rotation
from vlmkit.nn.sandwich import PerLayerInputs, sights_of
from vlmkit.parallel.band import Band
from vlmkit.parallel.groups import tag
from vlmkit.parallel.sequence import context_shards, decoder_shards, own_shard, select_for_output_layer, take
from vlmkit.specs.sandwich import SandwichDecoder
from vlmkit.specs.stack import Decoder


class LanguageModel(MegatronModule):
    def __init__(self, config: TransformerConfig, shape: Decoder, options: BuildOptions, chunk: int) -> None:
        super().__init__(config)
        self.shape, self.grid = shape, options.grid
        self.cache: Cache | None = None  # Set for each pass of generation.
        layout, groups = self.grid.layout, self.grid.decoder
        self.is_first, self.is_last = chunk == 0, chunk == len(layout.stage_layers) - 1
        self.layers = layout.layers_of(chunk)
        self.vp_stage = chunk // layout.stages if layout.vpp > 1 else None
        if self.is_first:
            self.embedding = LanguageModelEmbedding(config, layout.padded(shape.vocab), 0, "none", tp_group=groups.tp)
            table = self.embedding.word_embeddings
            _mark_padding(table.weight, shape.vocab, groups.tp.rank())
            if layout.tp == 1:
                table.forward = functools.partial(self.grid.accelerator.look_up, table=table.weight)
        self.layer_inputs = None
        if self.is_first and isinstance(shape, SandwichDecoder) and shape.layer_inputs:
            self.layer_inputs = PerLayerInputs(config, shape.layer_inputs, options)
        specs = [_decoder_layer(shape, options, layer) for layer in self.layers]
        self.decoder = TransformerBlock(
            config,
            TransformerBlockSubmodules(specs, options.backend.norm),
            post_process=self.is_last,
            pg_collection=groups,
            vp_stage=self.vp_stage,
        )
        if self.is_last:
            self.output_layer = OutputLayer(
                shape.hidden,
                layout.padded(shape.output_vocab),
                config=config,
                init_method=config.init_method,
                bias=False,
                skip_weight_param_allocation=shape.tied and self.is_first,
                tp_group=groups.tp,
            )
            if self.output_layer.weight is not None:
                _mark_padding(self.output_layer.weight, shape.output_vocab, groups.tp.rank())
        if shape.tied and self.is_first != self.is_last:
            # Each end of the pipeline holds a copy. Megatron adds up their gradients, and counts the first.
            tag(self.tied_weight(), shared_embedding=True, shared=self.is_last)

        self.start_step(1.0)

    def start_step(self, per_token: torch.Tensor | float) -> None:
        """`per_token` is 1 / the step's tokens. The engine reads the sums after the step."""
        self.router_loss_scale = per_token
        self.router_loss_sum: torch.Tensor | float = 0.0
        self.expert_tokens: dict[int, torch.Tensor] = {}  # By layer.

    def tied_weight(self) -> torch.Tensor:
        return self.embedding.word_embeddings.weight if self.is_first else self.output_layer.weight

    def embed(self, batch: PackedBatch) -> torch.Tensor:
        """Return [this rank's tokens, 1, hidden]."""
        ids = take(batch.tokens, context_shards(self.grid), self.grid).unsqueeze(0)
        embedded, scale = self.embedding(ids, position_ids=None), self.shape.embedding_scale
        # The published models were trained with the scale rounded to their precision.
        return embedded if scale == 1 else embedded * torch.tensor(scale, dtype=embedded.dtype, device="cpu").item()

    def forward(
        self, hidden: torch.Tensor, features: torch.Tensor | None, batch: PackedBatch, cross: CrossView | None
    ) -> torch.Tensor:
        """`features` is [this rank's image features, levels, hidden], for DeepStack or cross-attention layers."""
        context = self._context(batch, cross)
        if self.layer_inputs:
            hidden = torch.cat([hidden, self.layer_inputs(hidden, batch)], dim=2)
        hidden = self.decoder(block_input(hidden, self.decoder), None, context=features, packed_seq_params=context)
        self.router_loss_sum = sum(context.router_losses.values(), self.router_loss_sum)
        for number, tokens in context.expert_tokens.items():  # Megatron counts layers from 1.
            self.expert_tokens[number - 1] = self.expert_tokens.get(number - 1, 0) + tokens
        return hidden

    def head(self, hidden: torch.Tensor, batch: PackedBatch, labels: torch.Tensor) -> Head:
        shards = context_shards(self.grid)
        return self.output(hidden, batch.supervised.rows(shards), labels[batch.supervised.span(shards)])

    def logits(self, hidden: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """Return [tokens, vocabulary], whole on every rank."""
        rows = torch.arange(len(batch.tokens) // self.grid.layout.cp, device=hidden.device)
        logits = self.output(hidden, rows, None)
        whole = gather_from_sequence_parallel_region(
            logits, tensor_parallel_output_grad=False, group=self.grid.decoder.cp
        )
        return whole[: batch.token_count]

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        if self.shape.tied and (copy := state.get(f"{prefix}output_layer.weight")):
            copy.key, copy.replica_id = f"{prefix}embedding.word_embeddings.weight", (1, *copy.replica_id[1:])
        return state

    def output(self, hidden: torch.Tensor, rows: torch.Tensor, labels: torch.Tensor | None) -> Any:
        selected = select_for_output_layer(hidden.squeeze(1), rows, self.grid)
        weight = self.tied_weight() if self.shape.tied else None
        return self.output_layer(selected, labels, weight, self.shape.output_vocab, self.shape.logit_cap)

    def _context(self, batch: PackedBatch, cross: CrossView | None = None) -> DecoderContext:
        query_scale = None
        if tuning := self.shape.temperature:
            query_scale = 1 + tuning.scale * torch.log1p((batch.positions[:, :1, None] + 1) // tuning.floor)
        # Transformer Engine's kernels need certain counts of rows.
        reads_some = batch.labels is not None or (self.cache is not None and not self.cache.is_step)
        skips = reads_some and self.shape.can_skip_rows(self.grid.layout) and self.config.transformer_impl == "local"
        return DecoderContext(
            read_rows=batch.supervised.rows(context_shards(self.grid)) if skips else None,
            segments=batch.samples,
            rotation=text_rotation(self.shape.rotary, self.shape.head_dim, batch.positions),
            chunks=batch.chunks,
            chunk=self.shape.chunk,
            cache=self.cache,
            query_scale=query_scale,
            sights=sights_of(self.shape, batch, self.grid, skips) if isinstance(self.shape, SandwichDecoder) else {},
            forks=batch.forks,
            fork_bands={each: Band.over(batch, None, None, (), each) for each in (False, True) if batch.forks},
            image_rows=batch.image_slots.rows(decoder_shards(self.grid)),
            routed_tokens=take(batch.tokens, own_shard(self.grid), self.grid),
            routed_row_ids=take(batch.row_ids, own_shard(self.grid), self.grid),
            row_tokens=batch.row_tokens,
            router_loss_scale=self.router_loss_scale,
            cross=cross,
            windows=cross.windows if cross else None,
        )


def _mark_padding(table: torch.Tensor, vocab: int, rank: int) -> None:
    """Rows past the vocabulary only even out the tensor ranks' shares. They stay zero, and are never stored."""
    tag(table, stored_rows=vocab)
    table.detach()[max(0, vocab - rank * len(table)) :].zero_()


def _decoder_layer(shape: Decoder, options: BuildOptions, number: int) -> ModuleSpec:
    layer = shape.stack[number]
    if number < shape.deepstack_levels:
        return layer_module(layer, options, DeepStackLayer)
    return layer_module(layer, options, LastLayer) if shape.skips_unread_rows(number) else layer_module(layer, options)
