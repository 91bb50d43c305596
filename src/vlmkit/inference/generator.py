"""The decoding loop, on one rank or under any layout, and how it chooses the next token."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_layer import MoELayer

from vlmkit.data.batch import UNSUPERVISED, EncodedSample, PackedBatch, Picks, collate
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.inference.cache import caching
from vlmkit.inference.options import Options
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.parallel.sequence import context_shards

TokenChooser = Callable[[torch.Tensor], int]  # From one token's logits.


@dataclass(eq=False)
class Completion:
    """A prompt, and its answer so far."""

    prompt: EncodedSample
    limit: int  # Of new tokens, the one that ends the answer among them. It may be lowered between steps.
    choose: TokenChooser | None = None  # None is greedy.
    tokens: list[int] = field(default_factory=list)  # Without the one that ends the answer.
    ended: bool = False  # By the model, and not by the limit.

    @property
    def is_live(self) -> bool:
        return not self.ended and len(self.tokens) < self.limit


class Generator:
    """All ranks call each method together. Those that share a data-parallel rank bring the same completions."""

    def __init__(
        self,
        chunks: Sequence[VisionLanguageModel],
        encoder: ChatTaskEncoder,
        end_ids: frozenset[int],
        data_step: Callable[[PackedBatch, torch.device], PackedBatch] = PackedBatch.to,
    ) -> None:
        self.chunks, self.encoder, self._end_ids, self._data_step = chunks, encoder, end_ids, data_step
        self.grid, self._dtype = chunks[0].grid, chunks[0].config.params_dtype
        self._blank, self._step_form = encoder.blank_sample(), replace(encoder.form, min_length=1)

    def answer(self, completions: Sequence[Completion], after_step: Callable[[], None] = lambda: None) -> None:
        """Go on until no rank has a live completion. One without any runs padding, as others may need its experts."""
        ends = np.cumsum([len(each.prompt.tokens) for each in completions], dtype=np.int64) - 1
        prompts = self._data_step(self.encoder.batch([[each.prompt for each in completions]]), self.grid.device)
        batch, live = self._asking_at(prompts, ends), list(range(len(completions)))
        with self.evaluating(), caching(self.chunks, ends) as reaches:
            while True:
                writing = [completions[number] for number in live]
                for completion, token in zip(writing, self._next_tokens(batch, writing), strict=True):
                    completion.ended = token in self._end_ids
                    if not completion.ended:
                        completion.tokens.append(token)
                after_step()
                live = [number for number in live if completions[number].is_live]
                if not self.sum_over_ranks(len(live)):
                    return
                for reach in reaches:
                    reach.advance(live)
                step = self._newest_tokens([completions[number] for number in live])
                batch = self.chunks[0].continuing(prompts, torch.from_numpy(ends[live]), step)

    def sum_over_ranks(self, count: int) -> int:
        """Add up the data-parallel ranks' counts."""
        if self.grid.layout.dp == 1:
            return count
        total = torch.tensor(count, device=self.grid.device)
        dist.all_reduce(total, group=self.grid.decoder.dp)
        return int(total)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        for chunk in self.chunks:
            chunk.eval()
        with torch.no_grad(), self.grid.accelerator.fast_products(self._dtype), _keeping_all_tokens(self.chunks):
            yield

    def _newest_tokens(self, completions: Sequence[Completion]) -> PackedBatch:
        """No token counts as an image slot here, though a model may well write that token."""
        samples = [
            EncodedSample(
                tokens=np.array(completion.tokens[-1:]),
                labels=np.array([UNSUPERVISED]),
                positions=completion.prompt.positions[-1:] + len(completion.tokens),  # A prompt ends in text.
                images=(),
            )
            for completion in completions
        ]
        batch = collate([samples], self._blank, [], self._step_form).to(self.grid.device)
        return self._asking_at(batch, np.arange(len(samples)))

    def _asking_at(self, batch: PackedBatch, places: np.ndarray) -> PackedBatch:
        """Return the batch with `supervised` as the places whose logits are wanted."""
        wanted = np.zeros(len(batch.tokens), bool)
        wanted[places] = True
        picks = Picks.where(wanted, self.grid.layout.sequence_shards).to(self.grid.device)
        return replace(batch, supervised=picks, labels=None)

    def _next_tokens(self, batch: PackedBatch, completions: Sequence[Completion]) -> list[int]:
        """The last stage's context ranks each choose some, and all ranks get all."""
        grid, hidden = self.grid, self._through_pipeline(batch)
        tokens = torch.zeros(len(batch.tokens), dtype=torch.int64, device=grid.device)
        own = batch.supervised.span(context_shards(grid))
        if self.chunks[-1].post_process and completions[own]:
            logits = self.chunks[-1].language_model.output(hidden, batch.supervised.rows(context_shards(grid)), None)
            tokens[own] = logits.argmax(dim=1)
            for place, completion in enumerate(completions[own]):
                if completion.choose:
                    tokens[own.start + place] = completion.choose(logits[place])
        for group in (grid.decoder.cp, grid.decoder.pp):
            if group.size() > 1:
                dist.all_reduce(tokens, group=group)
        return tokens[: len(completions)].tolist()

    def _through_pipeline(self, batch: PackedBatch) -> torch.Tensor:
        """Return what this rank's last chunk gives. Each token needs the one before, so the stages take turns."""
        grid, stages = self.grid, self.grid.layout.stages
        for number, chunk in zip(grid.chunks, self.chunks, strict=True):
            if not chunk.pre_process:
                message = torch.empty(chunk.message_shape(batch, number), dtype=self._dtype, device=grid.device)
                dist.recv(message, group=grid.decoder.pp, group_src=(number - 1) % stages)
                chunk.set_input_tensor([message])
            output = chunk.decode(batch)
            if not chunk.post_process:
                dist.send(output.contiguous(), group=grid.decoder.pp, group_dst=(number + 1) % stages)
        return output


@contextlib.contextmanager
def _keeping_all_tokens(chunks: Sequence[VisionLanguageModel]) -> Iterator[None]:
    """An expert's capacity is a share of the batch, which in a step of a few tokens would drop most of them."""
    layers: list[Any] = [module for chunk in chunks for module in chunk.modules() if isinstance(module, MoELayer)]
    limits = [(layer.config.moe_expert_capacity_factor, layer.token_dispatcher.drop_and_pad) for layer in layers]

    def limit(settings: Sequence[tuple[float | None, bool]]) -> None:
        for layer, setting in zip(layers, settings, strict=True):
            layer.config.moe_expert_capacity_factor, layer.token_dispatcher.drop_and_pad = setting

    try:
        limit([(None, False)] * len(layers))
        yield
    finally:
        limit(limits)


def sampler(options: Options, number: int) -> TokenChooser | None:
    """Return None for greedy decoding. Each prompt has its own random numbers, so its batch does not matter."""
    if options.is_greedy:
        return None
    random = np.random.default_rng(None if options.seed is None else [options.seed, number])
    return functools.partial(_draw, options=options, random=random)


def probabilities(logits: torch.Tensor, options: Options) -> torch.Tensor:
    """Temperature, then top-k, then top-p, in the order of transformers."""
    logits = (logits.double() - logits.max()) / (options.temperature or 1.0)
    if options.top_k and options.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(options.top_k).values[-1], -math.inf)
    if options.top_p and options.top_p < 1:
        falling, order = logits.softmax(0).sort(descending=True)
        logits[order[falling.cumsum(0) - falling >= options.top_p]] = -math.inf
    return logits.softmax(0)


def _draw(logits: torch.Tensor, options: Options, random: np.random.Generator) -> int:
    sums = probabilities(logits, options).cumsum(0)
    return int(torch.searchsorted(sums, sums[-1] * (1 - random.random())).clamp(max=len(sums) - 1))
