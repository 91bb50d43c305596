"""Answers a second, against transformers' batched `generate` at its best batch size. docs/generation.md has the method.

python -m benchmarks.generation [--model FOLDER] [--questions N] [--turns N]
"""

import argparse
import functools
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import vlmkit
from tests.support.checkpoints import make_checkpoint
from vlmkit.inference.options import Options
from vlmkit.inference.waiting import Completion
from vlmkit.parallel.groups import alone
from vlmkit.verification.oracle import load_oracle

_WORDS = ["what", "is", "the", "total", "on", "this", "receipt", "and", "which", "shop", "printed", "it"]
_MEDIAN_WORDS, _MOST_WORDS = 12, 80
_MEDIAN_ANSWER, _LONGEST_ANSWER = 16, 128  # Tokens.
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)

Tokens = list[list[int]]


@dataclass(frozen=True)
class Question:
    text: str
    image: str
    answer_tokens: int  # Random weights seldom end an answer, so this does. Neither side orders its work by it.


def write_questions(folder: Path, count: int, per_image: int) -> list[Question]:
    """The texts and the answers' lengths are the same for any `per_image`."""
    rng, questions = random.Random(0), []
    for number in range(count):
        path, size = folder / f"{number // per_image}.jpg", (rng.randint(100, 640), rng.randint(100, 640))
        if not path.exists():
            coarse = np.random.RandomState(number).randint(0, 256, (24, 24, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(path, quality=90)
        words = min(_MOST_WORDS, 1 + int(rng.lognormvariate(0, 0.7) * _MEDIAN_WORDS))
        tokens = min(_LONGEST_ANSWER, 1 + int(rng.lognormvariate(0, 1) * _MEDIAN_ANSWER))
        questions.append(Question(" ".join(rng.choices(_WORDS, k=words)), str(path), tokens))
    return questions


class Ours:
    def __init__(self, folder: Path) -> None:
        self._model = vlmkit.load_model(folder)

    def prompt(self, question: Question) -> Any:
        return self._model.given({"prompt": question.text, "image": question.image}, "a question").prompt

    def answer(self, questions: Sequence[Question]) -> Tokens:
        """As `Model.generate` does, but with a limit for each answer."""
        generator = self._model._generator
        given, kept = itertools.tee(Completion(self.prompt(each), each.answer_tokens) for each in questions)
        with alone(generator.grid.layout, generator.grid.device):
            for _ in generator.finished(given, Options().batch_size):
                pass
        return [completion.tokens for completion in kept]


class Theirs:
    def __init__(self, folder: Path, like: Ours) -> None:
        (chunk,) = like._model._generator.chunks
        self._model = load_oracle(folder, chunk.config.params_dtype).to(chunk.grid.device)
        self._processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left")
        self._end_ids = sorted(like._model._generator._end_ids)

    def answer(self, questions: Sequence[Question], batch_size: int) -> Tokens:
        return [tokens for batch in itertools.batched(questions, batch_size) for tokens in self._batch(batch)]

    def _batch(self, questions: Sequence[Question]) -> Tokens:
        contents = ([{"type": "image"}, {"type": "text", "text": each.text}] for each in questions)
        chats = [[{"role": "user", "content": content}] for content in contents]
        texts = self._processor.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        images = [[Image.open(each.image)] for each in questions]
        inputs = self._processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
        start, limits = inputs["input_ids"].shape[1], [each.answer_tokens for each in questions]
        stops = torch.tensor(limits, device=self._model.device) + start
        output = self._model.generate(
            **inputs.to(self._model.device, self._model.dtype),
            do_sample=False,
            max_new_tokens=max(limits),
            eos_token_id=self._end_ids,
            stopping_criteria=[lambda ids, scores, **_: stops <= ids.shape[1]],
        )
        rows = (row[:limit] for row, limit in zip(output[:, start:].tolist(), limits, strict=True))
        return [list(itertools.takewhile(lambda token: token not in self._end_ids, row)) for row in rows]


def timed(answer: Callable[[], Tokens]) -> tuple[float, Tokens]:
    """Return answers a second, and the answers."""
    start, answers = time.perf_counter(), answer()
    return len(answers) / (time.perf_counter() - start), answers


def best_batch_size(theirs: Theirs, questions: Sequence[Question]) -> int:
    """Start in the middle, and try the neighbours of the best so far until both have been tried."""
    rates: dict[int, float] = {}
    best = len(_BATCH_SIZES) // 2
    while untried := [at for at in (best, best + 1, best - 1) if 0 <= at < len(_BATCH_SIZES) and at not in rates]:
        rates[untried[0]] = timed(functools.partial(theirs.answer, questions, _BATCH_SIZES[untried[0]]))[0]
        best = max(rates, key=rates.__getitem__)
    tried = ", ".join(f"{rate:.2f} at {_BATCH_SIZES[at]}" for at, rate in sorted(rates.items()))
    print(f"transformers' answers a second by batch size: {tried}", flush=True)
    return _BATCH_SIZES[best]


def compare(folder: Path, model: Path, count: int, turns: int) -> None:
    ours, batch_size = Ours(model), None
    theirs = Theirs(model, ours)
    for per_image in (1, 4):
        (images := folder / str(per_image)).mkdir()
        questions = write_questions(images, count, per_image)
        lengths = {each: len(ours.prompt(each).tokens) for each in questions}
        by_length = sorted(questions, key=lengths.__getitem__)  # It spares them padding, and is not timed.
        if not batch_size:
            ours.answer(by_length[:2]), theirs.answer(by_length[:2], 2)  # To warm up.
            batch_size = best_batch_size(theirs, by_length)
        sides = functools.partial(ours.answer, questions), functools.partial(theirs.answer, by_length, batch_size)
        our_turns, their_turns = zip(*(tuple(map(timed, sides)) for _ in range(turns)), strict=True)
        our_rates, their_rates = ([rate for rate, _ in side] for side in (our_turns, their_turns))
        our_tokens, their_tokens = our_turns[0][1], dict(zip(by_length, their_turns[0][1], strict=True))
        same = sum(tokens == their_tokens[each] for each, tokens in zip(questions, our_tokens, strict=True))
        print(
            f"{per_image} for each image, {count} questions of {_spread(list(lengths.values()), 0)} tokens, "
            f"answers of {_spread(list(map(len, our_tokens)), 0)}, of which {same} are the same on both sides\n"
            f"  answers a second: vlmkit {_spread(our_rates)}, transformers {_spread(their_rates)} at batch size "
            f"{batch_size}: {statistics.median(our_rates) / statistics.median(their_rates):.2f} times",
            flush=True,
        )


def _spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a Hugging Face folder; by default, a small random Qwen3-VL")
    parser.add_argument("--questions", type=int, default=64)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        model = options.model or Path(temporary, "model")
        if not options.model:
            make_checkpoint("qwen3_vl", model, "small")
        compare(Path(temporary), model, options.questions, options.turns)


if __name__ == "__main__":
    main()
