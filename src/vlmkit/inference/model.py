"""A loaded model, which answers prompts that are written like training samples."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tokenizers.decoders import DecodeStream

from vlmkit.base.errors import InputError, RunError, suggestion
from vlmkit.config.schema import DataConfig
from vlmkit.data.batch import EncodedSample
from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.readers.columns import has_own_question
from vlmkit.data.readers.formats import parse
from vlmkit.data.readers.record import RawSample, ReadRecord, Record
from vlmkit.inference.generator import Completion, Generator, sampler
from vlmkit.inference.options import Options
from vlmkit.parallel.groups import alone

_Show = Callable[[str], None]


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]  # Without the one that ended it.
    cut: bool  # Whether it reached the limit before the model ended it.


@dataclass(frozen=True)
class Question:
    source: str
    prompt: EncodedSample
    expected: str | None  # The sample's own last answer.
    format: str
    unread_keys: list[str]
    notes: list[str]  # What was done to it.


class Model:
    def __init__(self, generator: Generator) -> None:
        self._generator, self.encoder = generator, generator.encoder

    def generate(self, prompts: Iterable[Mapping[str, Any]], **options: Any) -> list[Answer]:
        """Answer each prompt, which is a dictionary like a line of a training file. docs/python.md has the options."""
        if isinstance(prompts, Mapping | str):
            raise InputError('give a list of prompts, such as [{"prompt": "What is it?", "image": "a.jpg"}]')
        if unknown := sorted(options.keys() - (known := vars(Options()))):
            raise InputError(f"generate has no option {unknown[0]}; {suggestion(unknown[0], known)}")
        questions = (self.given(fields, f"prompts[{place}]") for place, fields in enumerate(prompts))
        return [answer for _, answer in self.answers(questions, Options(**options)) if answer]

    def given(self, fields: Mapping[str, Any], name: str) -> Question:
        """Relative paths start at the working folder. A prompt that is given wins over `data.prompt`."""
        record = ReadRecord(name, 1, 0, 0, RawSample(dict(fields) if isinstance(fields, Mapping) else fields))
        data = self.encoder.data
        if isinstance(fields, Mapping) and has_own_question(fields, data.prompt):
            data = replace(data, prompt=None)
        try:
            question = self.question(record, data.media_root or str(Path.cwd()), data)
        except SampleError as error:
            raise InputError(f"{name}: {error}") from None
        assert question, "only a dataset excludes samples"
        return question

    def question(self, record: Record, media_root: str, data: DataConfig) -> Question | None:
        """A last turn of the assistant's is set aside. Return None for a sample that its dataset excludes."""
        if not (parsed := parse(record, media_root, data, needs_answer=False)):
            return None
        turns = parsed.sample.turns
        has_answer = bool(turns) and turns[-1]["role"] == "assistant"
        end = len(turns) - has_answer
        if not end or turns[end - 1]["role"] not in ("user", "tool") or not turns[end - 1]["parts"]:
            raise SampleError("has nothing to answer; end it with a user turn that is not empty, or with its answer")
        sample = self.encoder.fit_prompt(parsed.sample, end)
        expected = self.encoder.text_of(self.encoder.reference(sample, end)) if has_answer else None
        prompt = self.encoder.encode_prompt(sample, end)
        return Question(sample.source, prompt, expected, parsed.format, parsed.unread_keys, sample.notes)

    def answers[T: Question | Problem](
        self, questions: Iterable[T], options: Options, on_text: _Show | None = None
    ) -> Iterator[tuple[T, Answer | None]]:
        """Yield each in order. A problem has no answer. `on_text` gets a batch's first answer as it grows."""
        for batch in itertools.batched(enumerate(questions), options.batch_size):
            completions = {
                number: Completion(each.prompt, self._limit(each.prompt, options), sampler(options, number))
                for number, each in batch
                if isinstance(each, Question)
            }
            if completions:
                self._answer(list(completions.values()), options, on_text)
            for number, each in batch:
                done = completions.get(number)
                yield each, Answer(self._text(done, options), done.tokens, not done.ended) if done else None

    def _answer(self, completions: Sequence[Completion], options: Options, on_text: _Show | None) -> None:
        first, grid, tokenizer = completions[0], self._generator.grid, self.encoder.processor.tokenizer
        decoder, decoded, shown = DecodeStream(skip_special_tokens=not options.special_tokens), "", 0

        def stream() -> None:
            nonlocal decoded, shown
            if not on_text:
                return
            if first.is_live:
                with contextlib.suppress(Exception):  # Bytes that are no UTF-8 can stop it. The rest comes at the end.
                    decoded += decoder.step(tokenizer.backend_tokenizer, first.tokens[-1]) or ""
            text = decoded.removeprefix(self.encoder.chat.gap) if first.is_live else self._text(first, options)
            on_text(text[shown:])
            shown = len(text)

        try:
            with alone(grid.layout, grid.device):
                self._generator.answer(completions, stream)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
                raise
            tokens = sum(len(each.prompt.tokens) for each in completions)
            raise RunError(
                f"out of memory on {tokens:,} tokens of prompts; lower the batch size, or data.max_image_tokens"
            ) from None

    def _limit(self, prompt: EncodedSample, options: Options) -> int:
        return min(options.max_new_tokens, self.encoder.max_length - len(prompt.tokens))

    def _text(self, completion: Completion, options: Options) -> str:
        return self.encoder.text_of(completion.tokens, options.special_tokens)
