"""What `vlmkit generate` prints: answers to `out`, and all else to `notes`."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from vlmkit.base.errors import InputError
from vlmkit.base.text import counted
from vlmkit.data.conversation import Problem, SampleError, printable
from vlmkit.data.readers.formats import id_of
from vlmkit.data.readers.record import Record
from vlmkit.data.readers.sources import find_sources
from vlmkit.inference.model import Model, Question
from vlmkit.inference.options import Options


def answer_prompt(model: Model, fields: Mapping[str, Any], options: Options, out: TextIO, notes: TextIO) -> None:
    def show(text: str) -> None:
        print(printable(text) if out.isatty() else text, end="", file=out, flush=True)

    question = model.given(fields, "the prompt", options.thinking)
    for note in question.notes:
        print(printable(f"The prompt is one of those that {note}."), file=notes)
    ((_, answer),) = model.answers([question], options, show)
    show("\n")
    if answer and answer.cut:
        print(f"The answer was cut at {_limit(len(answer.tokens), options)}.", file=notes)


def answer_file(model: Model, path: Path, pipe: str | None, options: Options, out: TextIO, notes: TextIO) -> None:
    """Write one line for each sample, a bad one too, so that the output lines up with the input.

    If the file is the copy of a `pipe`, its samples go by that name, and their paths start at the working folder.
    """
    samples, bad, cut = 0, 0, list[int]()
    said: set[str] = set()
    ids: deque[tuple[str, Any] | None] = deque()  # Of the samples that have been read and not yet answered.
    for question, answer in model.answers(_questions(model, path, pipe, ids, options), options):
        samples += 1
        id_key, id_ = ids.popleft() or (None, None)
        line: dict[str, Any] = {"id": id_} if id_key else {}
        if isinstance(question, Problem):
            bad += 1
            print(question, file=notes, flush=True)
            line |= {"source": f"{question.file}:{question.line}", "error": question.reason}
        else:
            assert answer
            for remark in (remark for remark in _remarks(question, model, id_key) if remark not in said):
                said.add(remark)
                print(printable(f"From {question.source}: {remark}"), file=notes, flush=True)
            if answer.cut:
                cut.append(len(answer.tokens))
            expected = {} if question.expected is None else {"expected": question.expected}
            line |= {"source": question.source, "answer": answer.text, **expected}
            line |= {"cut": answer.cut, "tokens": answer.tokens}
        print(json.dumps(line), file=out, flush=True)
    if cut:
        print(f"{len(cut):,} of {samples:,} answers were cut at {_limit(max(cut), options)}.", file=notes)
    if not samples:
        raise InputError(f"{pipe or path} holds no prompts; write one on each line")
    if bad:
        raise InputError(f'{bad:,} of {samples:,} samples have an "error" in place of an answer; mend those lines')


def _remarks(question: Question, model: Model, id_key: str | None) -> Iterator[str]:
    if question.format.startswith(("captions", "classes")):
        asked = model.encoder.data.caption_prompt
        yield f'with no question, the model is asked "{asked}"; if a key holds one, name it with data.question_key'
    yield from (f'the key "{key}" is not read' for key in question.unread_keys if key != id_key)
    yield from (f"some samples {note}" for note in question.notes)


def _questions(
    model: Model, path: Path, pipe: str | None, ids: deque[Any], options: Options
) -> Iterator[Question | Problem]:
    data = model.encoder.data
    for source in (each.under(data) for each in find_sources(path, data.split, data.subset, required=True)):
        for record in source.records():
            root = str(source.media_root or Path.cwd()) if pipe else source.root_for(record.file)
            named = replace(record, file=pipe) if pipe else record
            if question := named if isinstance(named, Problem) else _question(model, named, root, options):
                ids.append(None if isinstance(record, Problem) else id_of(record))
                yield question


def _question(model: Model, record: Record, media_root: str, options: Options) -> Question | Problem | None:
    try:
        return model.question(record, media_root, model.encoder.data, options.thinking)
    except SampleError as error:
        return record.problem(error)


def _limit(tokens: int, options: Options) -> str:
    if tokens < options.max_new_tokens:
        return "the end of the model's context"
    return f"{counted(tokens, 'token')}; raise --max-new-tokens for more"
