"""The model's own answers to validation samples. All ranks call these together, with whole parameters."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist
from PIL import Image

from vlmkit.base.process import heartbeat
from vlmkit.base.text import shown
from vlmkit.data.conversation import Conversation, SampleError, Turn, first_turns, supervised_turns
from vlmkit.data.corpus import Corpus
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, cook_record
from vlmkit.data.media.images import load_image, thumbnail_url
from vlmkit.data.media.video import load_frames
from vlmkit.engine.engine import Engine
from vlmkit.engine.ranks import from_all
from vlmkit.inference.generator import Generator
from vlmkit.inference.waiting import Completion

_SPARE_TOKENS = 8  # Beyond a reference's length: for white space, and the token that ends the answer.
_THUMBNAILS, _THUMBNAIL_SIDE = 4, 256


@dataclass(frozen=True)
class _Case:
    number: int
    asked: Conversation  # The turns before the last supervised answer.
    expected: str
    completion: Completion


class Examiner:
    def __init__(self, engine: Engine, encoder: ChatTaskEncoder, corpus: Corpus) -> None:
        self._config, self._grid, self._encoder, self._corpus = engine.job.config, engine.grid, encoder, corpus
        self._generator = Generator(engine.chunks, encoder, encoder.end_ids, engine.functions.data_step)
        self._reader = corpus.reader()

    def judge(self, numbers: Sequence[int]) -> tuple[int, int]:
        """Return how many of these samples the model answers with their reference, and how many could be asked."""

        def limit(reference: list[int]) -> int:  # The same text may come in other tokens, of a byte each at worst.
            return len(self._encoder.text_of(reference).encode()) + _SPARE_TOKENS

        cases = self._answered(numbers, limit, stop_if_wrong=True)
        exact = [case.completion.ended and self._answer(case).strip() == case.expected.strip() for case in cases]
        return self._generator.sum_over_ranks(sum(exact)), self._generator.sum_over_ranks(len(exact))

    def examples(self) -> list[dict[str, Any]]:
        """Return answers for people to read, to the same few samples each time."""
        count, most = len(self._corpus.lengths), self._config.eval.sample_tokens
        numbers = np.linspace(0, count - 1, min(count, self._config.eval.samples), dtype=int).tolist()
        cases = self._answered(numbers, lambda reference: min(len(reference) + _SPARE_TOKENS, most))
        speaks = self._grid.stage == 0 and self._grid.decoder.tp_cp.rank() == 0
        own = {case.number: self._example(case) for case in cases if speaks}
        shares = from_all(own) if dist.get_world_size() > 1 else [own]
        return [share[number] for number in numbers for share in shares if number in share]

    def _answered(
        self, numbers: Sequence[int], limit: Callable[[list[int]], int], stop_if_wrong: bool = False
    ) -> Iterator[_Case]:
        """Yield this data-parallel rank's share. Ranks that run out keep step with the rest."""
        batches = self._batches(numbers[self._grid.decoder.dp.rank() :: self._grid.layout.dp])
        cases: list[_Case] = []

        def after_step() -> None:
            heartbeat.beat(self._config.train.stall_seconds)
            for case in (case for case in cases if stop_if_wrong and case.completion.is_live):
                if not case.expected.strip().startswith(self._answer(case).rstrip("\ufffd").strip()):
                    case.completion.limit = 0

        while self._generator.sum_over_ranks(len(batch := next(batches, []))):
            cases = self._load(batch, limit)
            self._generator.answer([case.completion for case in cases], after_step)
            yield from cases

    def _batches(self, numbers: Sequence[int]) -> Iterator[list[int]]:
        """Each has at most the tokens of a micro-batch, or one sample."""
        batch: list[int] = []
        room = budget = self._config.data.seq_length * self._config.train.micro_batch
        for number in numbers:
            if batch and self._corpus.lengths[number] > room:
                yield batch
                batch, room = [], budget
            batch.append(number)
            room -= self._corpus.lengths[number]
        yield batch

    def _load(self, numbers: list[int], limit: Callable[[list[int]], int]) -> list[_Case]:
        def load(number: int, sample: Conversation) -> _Case | None:
            end = supervised_turns(sample)[-1]
            try:
                prompt, reference = self._encoder.encode_prompt(sample, end), self._encoder.reference(sample, end)
            except SampleError:  # The loss pass meets the same fault, and names it.
                return None
            completion = Completion(prompt, limit(reference))
            return _Case(number, first_turns(sample, end), self._encoder.text_of(reference), completion)

        samples = [cook_record(self._reader[number]) for number in numbers]
        if not self._config.data.workers:
            return list(filter(None, map(load, numbers, samples)))
        with ThreadPoolExecutor(self._config.data.workers) as threads:
            return list(filter(None, threads.map(load, numbers, samples)))

    def _answer(self, case: _Case) -> str:
        return self._encoder.text_of(case.completion.tokens)

    def _example(self, case: _Case) -> dict[str, Any]:
        return {
            "source": shown(case.asked.source),
            "prompt": _as_text(case.asked.turns),
            "expected": case.expected,
            "answer": self._answer(case) + ("" if case.completion.ended else " [...]"),
            "images": [
                thumbnail_url(image, _THUMBNAIL_SIDE) for image in itertools.islice(_pictures(case.asked), _THUMBNAILS)
            ],
        }


def _as_text(turns: list[Turn]) -> str:
    texts = [
        "".join(part if isinstance(part, str) else "<video>" if part else "<image>" for part in turn["parts"])
        for turn in turns
    ]
    named = (f"{turn['role']}: {text}" for turn, text in zip(turns, texts, strict=True))
    return texts[0] if len(texts) == 1 else "\n".join(named)


def _pictures(sample: Conversation) -> Iterator[Image.Image]:
    yield from map(load_image, sample.images)
    for video in sample.videos:
        step = -(-len(video["clip"]["seconds"]) // _THUMBNAILS)
        yield from map(Image.fromarray, itertools.islice(load_frames(video), 0, None, step))
