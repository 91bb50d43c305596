"""What `vlmkit generate` prints: answers to `out`, and all else to `notes`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from vlmkit.base.errors import InputError
from vlmkit.base.text import counted
from vlmkit.data.conversation import Problem, SampleError, printable
from vlmkit.data.readers.sources import DataSource
from vlmkit.inference.model import Model, Question
from vlmkit.inference.options import Options


def answer_prompt(model: Model, fields: Mapping[str, Any], options: Options, out: TextIO, notes: TextIO) -> None:
    def show(text: str) -> None:
        print(printable(text) if out.isatty() else text, end="", file=out, flush=True)

    ((_, answer),) = model.answers([model.given(fields, "the prompt")], options, show)
    show("\n")
    if answer and answer.cut:
        print(f"The answer was cut at {_limit(len(answer.tokens), options)}.", file=notes)


def answer_file(model: Model, path: Path, options: Options, out: TextIO, notes: TextIO) -> None:
    """Write one line for each sample, a bad one too, so that the output lines up with the input."""
    samples, bad, cut = 0, 0, list[int]()
    said: set[str] = set()
    for question, answer in model.answers(_questions(model, path), options):
        samples += 1
        line: dict[str, Any]
        if isinstance(question, Problem):
            bad += 1
            print(question, file=notes, flush=True)
            line = {"source": f"{question.file}:{question.line}", "error": question.reason}
        else:
            assert answer
            for remark in (remark for remark in _remarks(question, model) if remark not in said):
                said.add(remark)
                print(printable(f"From {question.source}: {remark}"), file=notes, flush=True)
            if answer.cut:
                cut.append(len(answer.tokens))
            expected = {} if question.expected is None else {"expected": question.expected}
            line = {"source": question.source, "answer": answer.text, **expected}
            line |= {"cut": answer.cut, "tokens": answer.tokens}
        print(json.dumps(line), file=out, flush=True)
    if cut:
        print(f"{len(cut):,} of {samples:,} answers were cut at {_limit(max(cut), options)}.", file=notes)
    if not samples:
        raise InputError(f"{path} holds no prompts; write one JSON object on each line")
    if bad:
        raise InputError(f'{bad:,} of {samples:,} samples have an "error" in place of an answer; mend those lines')


def _remarks(question: Question, model: Model) -> Iterator[str]:
    if question.format.startswith("captions"):
        asked = model.encoder.data.caption_prompt
        yield f'with no question, the model is asked "{asked}"; if a key holds one, name it with data.question_key'
    yield from (f'the key "{key}" is not read' for key in question.unread_keys)


def _questions(model: Model, path: Path) -> Iterator[Question | Problem]:
    root = model.encoder.data.media_root
    source = DataSource(path, media_root=Path(root) if root else None)
    for record in source.records():
        if isinstance(record, Problem):
            yield record
            continue
        try:
            if question := model.question(record, source.root_for(record.file)):
                yield question
        except SampleError as error:
            yield record.problem(error)


def _limit(tokens: int, options: Options) -> str:
    if tokens < options.max_new_tokens:
        return "the end of the model's context"
    return f"{counted(tokens, 'token')}; raise --max-new-tokens for more"
