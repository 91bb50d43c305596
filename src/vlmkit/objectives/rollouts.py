"""Have the model answer a step's prompts, on the weights that train, and make micro-batches of what it wrote."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch

from vlmkit.base.hardware import ROLLOUT_SLOTS
from vlmkit.base.process import heartbeat
from vlmkit.data.batch import EncodedSample, PackedBatch, Patches, with_answers
from vlmkit.data.conversation import Conversation, SampleError, supervised_turns
from vlmkit.data.encoding.visuals import Prompt
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.ranks import from_all
from vlmkit.inference.generator import Generator
from vlmkit.inference.images import all_pixels
from vlmkit.inference.sampling import token_at
from vlmkit.inference.waiting import Completion
from vlmkit.nn.layers import trains
from vlmkit.objectives.post_training import Step


@dataclass
class Group:
    """A sample, and the model's answers to it. With none, it is trained on as it is."""

    number: int
    sample: Conversation
    prompt: Prompt
    completions: list[Completion]

    @property
    def answers(self) -> list[list[int]]:
        """The tokens that were drawn, with the one that ended each."""
        return [each.tokens if each.end is None else [*each.tokens, each.end] for each in self.completions]

    def encoded(self) -> EncodedSample:
        if not self.completions:
            return self.prompt
        last = self.prompt.tokens[-1]
        return with_answers(self.prompt, [(np.array([last, *each[:-1]]), np.array(each)) for each in self.answers])


class Rollouts:
    """Those of one step."""

    def __init__(self, step: Step, data: ChatData, limit: int, temperature: float, count: Callable[[int], int]) -> None:
        """`count` says how many answers the sample of a number gets."""
        engine, config, encoder = step.engine, data.job.config, data.encoder
        self._step, self._encoder, self._limit, self._temperature = step, encoder, limit, temperature
        self._seed, self._is_blind = config.train.seed, engine.draws_blindly
        banned = np.arange(data.job.architecture.decoder.output_vocab) >= encoder.vocabulary
        banned[[each for each in encoder.media_ids if each < len(banned)]] = True
        self._banned = torch.from_numpy(banned).to(engine.grid.device, non_blocking=True)
        generator = Generator(engine.chunks, encoder, encoder.end_ids, engine.functions.data_step, data.feature_store)
        self._images = generator.prompt_images()

        def load(each: tuple[int, Conversation]) -> Group | None:
            return self._group(*each, count(each[0]))

        with ThreadPoolExecutor(config.data.workers or 1) as threads:
            loading = [[threads.map(load, row) for row in rows] for rows in step.samples.conversations()]
            loaded = [[list(filter(None, row)) for row in rows] for rows in loading]
        lost = set(step.samples.failures)
        if engine.grid.layout.world > engine.grid.layout.dp:  # The ranks of a row must answer the same prompts.
            lost = lost.union(*from_all(lost))
        self._rows = [[[group for group in row if group.number not in lost] for row in rows] for rows in loaded]
        self.groups = [group for rows in self._rows for row in rows for group in row]
        first = (group.completions[0] for group in self.groups if group.completions)
        beat = functools.partial(heartbeat.beat, config.train.stall_seconds)
        for _ in generator.finished(first, ROLLOUT_SLOTS[config.launcher.accelerator], beat, self._images):
            pass

    def micro_batches(self, with_pixels: bool = False) -> list[PackedBatch]:
        """Unless they are `with_pixels`, a frozen tower's features are those that the answers were written with."""
        engine = self._step.engine
        is_frozen = engine.chunks[0].pre_process and not trains(engine.chunks[0].vision_model)
        reuses = is_frozen and not (with_pixels or engine.functions.may_read_pixels)
        return [self._micro_batch(rows, reuses) for rows in self._rows]

    def _micro_batch(self, rows: Sequence[Sequence[Group]], reuses_features: bool) -> PackedBatch:
        batch = self._encoder.batch([[group.encoded() for group in row] for row in rows])
        shown = [each for row in rows for group in row for each in group.prompt.shown]

        def load(device: torch.device) -> Patches:
            has_features = reuses_features and shown
            return (
                self._images.into(batch, shown) if has_features else all_pixels(self._encoder, shown, device)
            ).images

        return replace(batch, images=replace(batch.images, load=load))

    def _group(self, number: int, sample: Conversation, count: int) -> Group | None:
        try:
            if not count:
                return Group(
                    number, sample, self._encoder.with_pictures(self._encoder.outline_sample(sample), sample), []
                )
            prompt = self._encoder.encode_prompt(sample, supervised_turns(sample)[-1])
        except SampleError as error:
            self._step.samples.failures[number] = sample.problem(error)
            return None
        completions = [Completion(prompt, self._limit) for _ in range(count)]
        # By the token's place, and not in turn, as a row's logits are now on one context rank and now on another.
        chances = np.random.default_rng([self._seed, self._step.number, number]).random((count, self._limit))
        for completion, own in zip(completions, chances, strict=True):
            completion.choose = functools.partial(self._draw, own, completion.tokens)
        completions[0].twins = completions[1:]
        return Group(number, sample, prompt, completions)

    def _draw(self, chances: np.ndarray, written: list[int], logits: torch.Tensor) -> torch.Tensor:
        scores = (logits.double() * (0 if self._is_blind else 1 / self._temperature)).masked_fill_(
            self._banned, -torch.inf
        )
        return token_at(scores.softmax(0), chances[len(written)])
