"""A loaded model, which answers prompts that are written like training samples."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tokenizers.decoders import DecodeStream

from vlmkit.base.errors import InputError, RunError, suggestion
from vlmkit.config.objectives import Wanted
from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.encoding.visuals import Prompt
from vlmkit.data.readers.columns import has_own_question
from vlmkit.data.readers.formats import parse
from vlmkit.data.readers.record import RawSample, ReadRecord, Record
from vlmkit.inference.generator import Generator
from vlmkit.inference.options import Options
from vlmkit.inference.sampling import sampler
from vlmkit.inference.waiting import Completion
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
    prompt: Prompt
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
        chosen = Options(**options)
        questions = (self.given(each, f"prompts[{at}]", chosen.thinking) for at, each in enumerate(list(prompts)))
        return [answer for _, answer in self.answers(questions, chosen) if answer]

    def given(self, fields: Mapping[str, Any], name: str, thinking: bool | None = None) -> Question:
        """Relative paths start at the working folder. A prompt that is given wins over `data.prompt`."""
        record = ReadRecord(name, 1, 0, 0, RawSample(dict(fields) if isinstance(fields, Mapping) else fields))
        data = self.encoder.data
        if isinstance(fields, Mapping) and has_own_question(fields, data.prompt):
            data = replace(data, prompt=None)
        try:
            question = self.question(record, data.media_root or str(Path.cwd()), data, thinking)
        except SampleError as error:
            raise InputError(f"{name}: {error}") from None
        assert question, "only a dataset excludes samples"
        return question

    def question(self, record: Record, media_root: str, data: DataConfig, thinking: bool | None) -> Question | None:
        """A last turn of the assistant's is set aside. Return None for a sample that its dataset excludes."""
        if not (parsed := parse(record, media_root, data, Wanted(needs_answer=False))):
            return None
        turns = parsed.sample.turns
        has_answer = bool(turns) and turns[-1]["role"] == "assistant"
        end = len(turns) - has_answer
        if not end or turns[end - 1]["role"] not in ("user", "tool") or not turns[end - 1]["parts"]:
            raise SampleError("has nothing to answer; end it with a user turn that is not empty, or with its answer")
        sample = self.encoder.fit_prompt(parsed.sample, end)
        expected = self.encoder.text_of(self.encoder.reference(sample, end)) if has_answer else None
        prompt = self.encoder.encode_prompt(sample, end, thinking)
        return Question(sample.source, prompt, expected, parsed.format, parsed.unread_keys, sample.notes)

    def answers[T: Question | Problem](
        self, questions: Iterable[T], options: Options, on_text: _Show | None = None
    ) -> Iterator[tuple[T, Answer | None]]:
        """Yield each in order. A problem has no answer. `on_text` gets a lone question's answer as it grows."""
        asked: deque[tuple[T, Completion | None]] = deque()

        def completions() -> Iterator[Completion]:
            for number, each in enumerate(questions):
                if isinstance(each, Question):
                    completion = Completion(each.prompt, self._limit(each.prompt, options), sampler(options, number))
                    asked.append((replace(each, prompt=replace(each.prompt, shown=())), completion))
                    yield completion
                else:
                    asked.append((each, None))

        def ready() -> Iterator[tuple[T, Answer | None]]:
            while asked and not ((done := asked[0][1]) and done.is_live):
                answer = Answer(self._text(done, options), done.tokens, not done.ended) if done else None
                yield asked.popleft()[0], answer

        stream, grid = self._streamer(options), self._generator.grid

        def after_step() -> None:
            if on_text and (first := asked[0][1]):
                on_text(stream(first))

        try:
            with alone(grid.layout, grid.device):
                for _ in self._generator.finished(completions(), options.batch_size, after_step):
                    yield from ready()
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
                raise
            tokens = max((len(each.prompt.tokens) for _, each in asked if each), default=0)
            raise RunError(
                f"out of memory on prompts of up to {tokens:,} tokens; lower the batch size, or data.max_image_tokens"
            ) from None
        yield from ready()

    def _streamer(self, options: Options) -> Callable[[Completion], str]:
        """Return a function that gives the text that each step adds to an answer."""
        tokenizer = self.encoder.processor.tokenizer
        decoder, decoded, shown = DecodeStream(skip_special_tokens=False), "", 0

        def added(answer: Completion) -> str:
            nonlocal decoded, shown
            if answer.is_live and (options.special_tokens or answer.tokens[-1] not in self.encoder.chat.hidden_ids):
                with contextlib.suppress(Exception):  # Bytes that are no UTF-8 can stop it. The rest comes at the end.
                    decoded += decoder.step(tokenizer.backend_tokenizer, answer.tokens[-1]) or ""
            text = decoded.removeprefix(self.encoder.chat.gap) if answer.is_live else self._text(answer, options)
            new, shown = text[shown:], len(text)
            return new

        return added

    def _limit(self, prompt: Prompt, options: Options) -> int:
        return min(options.max_new_tokens, self.encoder.max_length - len(prompt.tokens))

    def _text(self, completion: Completion, options: Options) -> str:
        return self.encoder.text_of(completion.tokens, options.special_tokens)
