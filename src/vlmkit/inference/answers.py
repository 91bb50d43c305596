"""The model's own answers to validation samples. All ranks ask together, with whole parameters."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from vlmkit.base.process import heartbeat
from vlmkit.base.text import shown
from vlmkit.data.conversation import Conversation, SampleError, Turn, first_turns, supervised_turns
from vlmkit.data.corpus import Corpus
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, cook_record
from vlmkit.data.media.images import load_image, thumbnail_url
from vlmkit.data.media.video import load_frames
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.engine import Engine
from vlmkit.engine.ranks import from_all
from vlmkit.inference.generator import Generator
from vlmkit.inference.waiting import Completion
from vlmkit.scoring.panel import Answered
from vlmkit.scoring.scorers import split_reasoning

Reply = tuple[str, bool]  # The text, and whether it was cut.
_Limit = Callable[[list[str], list[int]], int]  # Of new tokens, from the accepted answers and the reference's tokens.

_SPARE_TOKENS = 8  # Beyond a reference's length: for white space, and the token that ends the answer.
_USUAL_TOKENS, _REASONING_TOKENS = 256, 4096
_MOST_SLOTS = {"cpu": 16, "cuda": 64}
_CACHED_PER_TRAINED = 8  # So many tokens' keys and values take no more room than one token's activations.
_THUMBNAILS, _THUMBNAIL_SIDE = 4, 320


@dataclass(frozen=True)
class _Case:
    number: int
    completion: Completion
    accepted: list[str]  # If there are any, it is stopped once it can become none of them.


class Examiner:
    def __init__(self, engine: Engine, data: ChatData, corpus: Corpus) -> None:
        encoder = data.encoder
        self._config, self._grid, self._encoder, self.corpus = engine.job.config, engine.grid, encoder, corpus
        self._generator = Generator(
            engine.chunks, encoder, encoder.end_ids, engine.functions.data_step, data.feature_store
        )
        self._reader = corpus.reader()
        room = _CACHED_PER_TRAINED * self._config.data.seq_length * self._config.train.micro_batch
        self._slots = min(max(1, room // int(corpus.lengths.max())), _MOST_SLOTS[self._config.launcher.accelerator])

    def replies(self, numbers: Sequence[int], only_if_exact: bool) -> dict[int, Reply]:
        """With `only_if_exact`, an answer that can no longer be one of the accepted is cut."""

        def limit(accepted: list[str], reference: list[int]) -> int:
            if most := self._config.eval.max_new_tokens:
                return most
            if only_if_exact:  # The same text may come in other tokens, of a byte each at worst.
                usual = max(len(each.encode()) for each in accepted) + _SPARE_TOKENS
            else:
                usual = max(_USUAL_TOKENS, 2 * len(reference))
            return max(usual, _REASONING_TOKENS) if self._reasons(reference) else usual

        return self._replies(numbers, limit, only_if_exact)

    def glimpses(self, numbers: Sequence[int]) -> dict[int, Reply]:
        """Return answers for people to read, which are not scored."""
        most = self._config.eval.sample_tokens
        return self._replies(
            numbers, lambda _, reference: min(len(reference) + _SPARE_TOKENS, most) if reference else most, False
        )

    def answered(self, number: int, reply: Reply = ("", False)) -> Answered:
        return answered(self._encoder, cook_record(self._reader[number]), [reply])[0]

    def thumbnails(self, number: int) -> list[str]:
        return thumbnails(cook_record(self._reader[number]))

    def _reasons(self, reference: list[int]) -> bool:
        return self._encoder.chat.reasons or bool(split_reasoning(self._encoder.text_of(reference))[0])

    def _replies(self, numbers: Sequence[int], limit: _Limit, stop_if_wrong: bool) -> dict[int, Reply]:
        """Each data-parallel rank answers a stretch of them, and all get all."""
        share = np.array_split(numbers, self._grid.layout.dp)[self._grid.decoder.dp.rank()].tolist()
        cases: dict[Completion, _Case] = {}
        own: dict[int, Reply] = {}

        def completions() -> Iterator[Completion]:
            for case in self._loaded(share, limit, stop_if_wrong):
                cases[case.completion] = case
                yield case.completion

        def after_step() -> None:
            heartbeat.beat(self._config.train.stall_seconds)
            for completion, case in cases.items():  # A short wrong answer may end, so that a report can show it.
                if case.accepted and completion.is_live and len(completion.tokens) >= _SPARE_TOKENS:
                    begun = self._encoder.text_of(completion.tokens).rstrip("\ufffd").strip()
                    if not any(each.strip().startswith(begun) for each in case.accepted):
                        completion.limit = 0

        for done in self._generator.finished(completions(), self._slots, after_step):
            own[cases.pop(done).number] = self._encoder.text_of(done.tokens), not done.ended
        shares = from_all(own) if self._grid.layout.world > 1 else [own]
        return dict(sorted({number: reply for share in shares for number, reply in share.items()}.items()))

    def _loaded(self, numbers: list[int], limit: _Limit, stop_if_wrong: bool) -> Iterator[_Case]:
        def load(number: int, sample: Conversation) -> _Case | None:
            end = supervised_turns(sample)[-1]
            try:
                prompt, reference = self._encoder.encode_prompt(sample, end), self._encoder.reference(sample, end)
            except SampleError:  # The loss pass meets the same fault, and names it.
                return None
            accepted = _accepted(sample, self._encoder.text_of(reference))
            stops = stop_if_wrong and not self._reasons(reference)
            return _Case(number, Completion(prompt, limit(accepted, reference)), accepted if stops else [])

        for some in itertools.batched(numbers, self._slots):
            samples = [cook_record(self._reader[number]) for number in some]
            with ThreadPoolExecutor(self._config.data.workers or 1) as threads:
                cases = list((threads.map if self._config.data.workers else map)(load, some, samples))
            yield from filter(None, cases)


def answered(encoder: ChatTaskEncoder, sample: Conversation, replies: Sequence[Reply]) -> list[Answered]:
    end = supervised_turns(sample)[-1]
    expected = encoder.text_of(encoder.reference(sample, end))
    prompt, accepted = _as_text(sample.turns[:end]), [] if "open" in sample.turns[end] else _accepted(sample, expected)
    source, votes = shown(sample.source), sample.references if accepted else []
    return [Answered(source, prompt, expected, accepted, sample.columns, *reply, votes=votes) for reply in replies]


def thumbnails(sample: Conversation) -> list[str]:
    pictures = itertools.islice(_pictures(first_turns(sample, supervised_turns(sample)[-1])), _THUMBNAILS)
    try:
        return [thumbnail_url(image, _THUMBNAIL_SIDE) for image in pictures]
    except SampleError:  # It has gone since it was judged. The next pass names it.
        return []


def _accepted(sample: Conversation, expected: str) -> list[str]:
    """Repeats stay, as they are annotators' votes."""
    listed = [each.strip() for each in sample.references]
    return listed if split_reasoning(expected)[1].strip() in listed else [expected, *listed]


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
