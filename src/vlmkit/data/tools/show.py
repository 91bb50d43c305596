"""Samples as the model sees them: the tokens that training would get, decoded again."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vlmkit.data.batch import UNSUPERVISED
from vlmkit.data.conversation import Conversation, Problem, SampleError, printable
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.readers.formats import parse
from vlmkit.data.readers.sources import DataSource

TokenUse = Literal["context", "supervised", "image"]

_COLOURS = {"context": "{}", "supervised": "\x1b[30;42m{}\x1b[0m", "image": "\x1b[36m{}\x1b[0m"}
_BRACKETS = {"context": "{}", "supervised": "[[{}]]", "image": "{}"}


@dataclass(frozen=True)
class View:
    sample: Conversation
    runs: list[tuple[TokenUse, str]]
    facts: str


def views(sources: Sequence[DataSource], encoder: ChatTaskEncoder, lines: Sequence[int]) -> Iterator[View | Problem]:
    """Take from each source in turn, with no index, so that a large file answers at once."""
    streams = [_source_views(source, encoder, lines) for source in sources]
    return (view for round_ in itertools.zip_longest(*streams) for view in round_ if view)


def _source_views(source: DataSource, encoder: ChatTaskEncoder, lines: Sequence[int]) -> Iterator[View | Problem]:
    for record in source.records():
        if lines and record.line > max(lines) and len(source.files()) == 1:
            return
        if lines and record.line not in lines:
            continue
        if isinstance(record, Problem):
            yield record
            continue
        try:
            if parsed := parse(record, source.root_for(record.file), encoder.data):
                yield _view(encoder.fit(parsed.sample)[0], parsed.format, encoder)
        except SampleError as error:
            yield record.problem(error)


def _view(sample: Conversation, format_: str, encoder: ChatTaskEncoder) -> View:
    encoded, tokenizer = encoder.encode_sample(sample), encoder.processor.tokenizer.backend_tokenizer
    supervised = np.append(False, encoded.labels[:-1] != UNSUPERVISED)  # A label is the token after its place.
    kinds = np.where(np.isin(encoded.tokens, encoder.slot_ids), "image", np.where(supervised, "supervised", "context"))
    runs: list[tuple[TokenUse, str]] = []
    for kind, run in itertools.groupby(zip(kinds.tolist(), encoded.tokens.tolist(), strict=True), lambda pair: pair[0]):
        ids = [id_ for _, id_ in run]
        text = tokenizer.decode(ids[:1] if kind == "image" else ids, skip_special_tokens=False)
        runs.append((kind, f"{text}(x{len(ids)})" if kind == "image" and len(ids) > 1 else text))
    facts = [f"{len(encoded.tokens):,} tokens, {supervised.sum():,} supervised", format_]
    return View(sample, runs, "; ".join(facts + [f"one of those that {note}" for note in sample.notes]))


def for_terminal(shown: Sequence[View | Problem], colour: bool) -> str:
    styles = _COLOURS if colour else _BRACKETS
    blocks = [f"Loss is taken on {styles['supervised'].format('text like this')}."]
    for view in shown:
        if isinstance(view, Problem):
            blocks.append(f"--- {view}")
            continue
        text = "".join(styles[kind].format(printable(run)) for kind, run in view.runs)
        blocks.append(f"--- {printable(view.sample.source)}: {view.facts}\n{text.rstrip()}")
    return "\n\n".join(blocks)
