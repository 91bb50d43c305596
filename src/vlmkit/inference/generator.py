"""The decoding loop, on one rank or under any layout."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_layer import MoELayer

from vlmkit.base.process import changed
from vlmkit.data.batch import UNSUPERVISED, EncodedSample, PackedBatch, Picks, collate
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.feature_store import FeatureStore
from vlmkit.inference.images import PromptImages, all_pixels
from vlmkit.inference.options import Options
from vlmkit.inference.waiting import Completion, Waiting
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.cache import Cache
from vlmkit.parallel.sequence import context_shards

_PASSES_APART = 32  # Data-parallel ranks that share no experts meet only so often, so that few wait for a prompt.


class Generator:
    """All ranks call each method together. Those that share a data-parallel rank bring the same completions."""

    def __init__(
        self,
        chunks: Sequence[VisionLanguageModel],
        encoder: ChatTaskEncoder,
        end_ids: frozenset[int],
        data_step: Callable[[PackedBatch, torch.device], PackedBatch] = PackedBatch.to,
        store: Callable[[], FeatureStore | None] = lambda: None,
    ) -> None:
        """`store` gives the feature cache, once the weights are loaded."""
        self._store = store
        self.chunks, self.encoder, self._end_ids, self._data_step = chunks, encoder, end_ids, data_step
        self.grid, self._dtype = chunks[0].grid, chunks[0].config.params_dtype
        self._blank, self._step_form = encoder.blank_sample(), replace(encoder.form, min_length=1)
        modules = (module for chunk in chunks for module in chunk.modules())
        self._expert_layers: list[Any] = [module for module in modules if isinstance(module, MoELayer)]

    def answer(self, completions: Sequence[Completion], after_step: Callable[[], None] = lambda: None) -> None:
        for _ in self.finished(completions, Options.batch_size, after_step):
            pass

    def finished(
        self,
        completions: Iterable[Completion],
        slots: int,
        after_step: Callable[[], None] = lambda: None,
        images: PromptImages | None = None,
    ) -> Iterator[Completion]:
        """Yield each as it finishes, with at most `slots` in flight. `completions` is read as room is needed.

        All ranks call `after_step` equally often. One with nothing to do runs padding, if others need its experts.
        """
        waiting, cache, live = Waiting(completions, slots), Cache(self.grid.device), list[Completion]()
        images, layout = images or self.prompt_images(), self.grid.layout
        in_step = layout.dp == 1 or layout.ep > 1 or layout.tp % layout.etp > 0
        for chunk in self.chunks:
            chunk.eval()
        for turn in itertools.count():
            arriving = waiting.admit(live, cache)
            live += [*arriving, *(twin for each in arriving for twin in each.twins)]
            if (in_step or turn % _PASSES_APART == 0) and not self.sum_over_ranks(len(live)):
                return
            if live or in_step:
                with self.evaluating(cache):
                    batch = self._prompts(arriving, cache, images) if arriving else self._newest_tokens(live, cache)
                    asked = [[each, *each.twins] for each in arriving] or [[each] for each in live]
                    self._extend(asked, self._asking_at(batch, cache.ends))
                cache.fork([place for place, each in enumerate(arriving) for _ in each.twins])
            after_step()
            yield from _release(live, cache)

    def prompt_images(self) -> PromptImages:
        return PromptImages(self.chunks[0], self.encoder, self._store())

    def sum_over_ranks(self, count: int) -> int:
        """Add up the data-parallel ranks' counts."""
        if self.grid.layout.dp == 1:
            return count
        total = torch.tensor(count, device=self.grid.device)
        dist.all_reduce(total, group=self.grid.decoder.dp)
        return int(total)

    @contextlib.contextmanager
    def evaluating(self, cache: Cache | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as undo, torch.no_grad(), self.grid.accelerator.fast_products(self._dtype):
            for chunk in self.chunks:
                undo.enter_context(changed(chunk.language_model.__dict__, {"cache": cache}))
            # An expert's capacity is a share of the batch, which in a step of a few tokens would drop most of them.
            for layer in self._expert_layers:
                undo.enter_context(changed(vars(layer.config), {"moe_expert_capacity_factor": None}))
                undo.enter_context(changed(vars(layer.token_dispatcher), {"drop_and_pad": False}))
            yield

    def _extend(self, asked: Sequence[Sequence[Completion]], batch: PackedBatch) -> None:
        """`asked` has those that draw from each wanted row's logits."""
        for completion, token in zip(itertools.chain(*asked), self._next_tokens(batch, asked), strict=True):
            if token in self._end_ids:
                completion.end = token
            else:
                completion.tokens.append(token)

    def _prompts(self, completions: Sequence[Completion], cache: Cache, images: PromptImages) -> PackedBatch:
        prompts = [completion.prompt for completion in completions]
        cache.begin_prompts([len(prompt.tokens) for prompt in prompts])
        for completion in completions:
            completion.prompt = replace(completion.prompt, shown=())
        batch, shown = self.encoder.batch([prompts]), [each for prompt in prompts for each in prompt.shown]
        if self._data_step is PackedBatch.to:
            return images.into(batch, shown).to(self.grid.device)
        # A user's step may change each use of an image in its own way.
        pixels = all_pixels(self.encoder, shown, torch.device("cpu")).images
        return self._data_step(replace(batch, images=pixels), self.grid.device)

    def _newest_tokens(self, completions: Sequence[Completion], cache: Cache) -> PackedBatch:
        """No token counts as an image slot here, though a model may well write that token."""
        cache.begin_step()
        samples = [
            EncodedSample(
                tokens=np.array(completion.tokens[-1:]),
                labels=np.array([UNSUPERVISED]),
                positions=completion.prompt.positions[-1:] + len(completion.tokens),  # A prompt ends in text.
                images=(),
            )
            for completion in completions
        ]
        return collate([samples], self._blank, [], self._step_form).to(self.grid.device)

    def _asking_at(self, batch: PackedBatch, places: np.ndarray) -> PackedBatch:
        """Return the batch with `supervised` as the places whose logits are wanted."""
        wanted = np.zeros(len(batch.tokens), bool)
        wanted[places] = True
        picks = Picks.where(wanted, self.grid.layout.sequence_shards).to(self.grid.device)
        return replace(batch, supervised=picks, labels=None)

    def _next_tokens(self, batch: PackedBatch, asked: Sequence[Sequence[Completion]]) -> list[int]:
        """The last stage's context ranks each choose some, and all ranks get all."""
        grid, hidden = self.grid, self._through_pipeline(batch)
        starts = [0, *itertools.accumulate(map(len, asked))]
        tokens = torch.zeros(max(1, starts[-1]), dtype=torch.int64, device=grid.device)
        own = batch.supervised.span(context_shards(grid))
        if self.chunks[-1].post_process and asked[own]:
            logits = self.chunks[-1].language_model.output(hidden, batch.supervised.rows(context_shards(grid)), None)
            if starts[-1] > len(asked):
                logits = torch.cat([row.expand(len(each), -1) for row, each in zip(logits, asked[own], strict=True)])
            chosen = tokens[starts[own.start] : starts[own.stop]].copy_(logits.argmax(dim=1))
            for place, completion in enumerate(itertools.chain(*asked[own])):
                if completion.choose:
                    chosen[place] = completion.choose(logits[place])
        for group in (grid.decoder.cp, grid.decoder.pp):
            if group.size() > 1:
                dist.all_reduce(tokens, group=group)
        return tokens[: starts[-1]].tolist()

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


def _release(live: list[Completion], cache: Cache) -> list[Completion]:
    """Take out those that have finished, and return them."""
    done = [(slot, completion) for slot, completion in enumerate(live) if not completion.is_live]
    for slot, _ in reversed(done):
        cache.release(slot)
        live[slot] = live[-1]
        live.pop()
    return [completion for _, completion in done]
