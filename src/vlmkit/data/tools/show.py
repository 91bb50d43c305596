"""Samples as the model sees them, for the terminal or as a page: the tokens that training would get, decoded again."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from vlmkit.base.text import render
from vlmkit.data.batch import UNSUPERVISED
from vlmkit.data.conversation import Box, Conversation, Problem, SampleError, printable, rejected_side, supervised_turns
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.media.images import load_image, thumbnail_url
from vlmkit.data.media.video import load_frames
from vlmkit.data.readers.formats import parse
from vlmkit.data.readers.sources import DataSource

TokenUse = Literal["context", "supervised", "image"]

_COLOURS = {"context": "{}", "supervised": "\x1b[30;42m{}\x1b[0m", "image": "\x1b[36m{}\x1b[0m"}
_BRACKETS = {"context": "{}", "supervised": "[[{}]]", "image": "{}"}
_IMAGE_SIDE, _FRAME_SIDE = 720, 240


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
            if parsed := parse(record, source.root_for(record.file), encoder.data, encoder.wanted):
                yield _view(encoder.fit(parsed.sample)[0], parsed.format, encoder)
        except SampleError as error:
            yield record.problem(error)


def _view(sample: Conversation, format_: str, encoder: ChatTaskEncoder) -> View:
    if sample.rejected:
        chosen, rejected = (
            _view(side, format_, encoder) for side in (replace(sample, rejected=[]), rejected_side(sample))
        )
        answer = list(itertools.dropwhile(lambda run: run[0] != "supervised", rejected.runs))
        return replace(chosen, runs=[*chosen.runs, ("context", "\nRejected: "), *answer])
    is_prompt, tokenizer = encoder.wanted.kind == "prompts", encoder.processor.tokenizer.backend_tokenizer
    encoded = (
        encoder.encode_prompt(sample, supervised_turns(sample)[-1]) if is_prompt else encoder.encode_sample(sample)
    )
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


class _Figure(NamedTuple):
    kind: str
    caption: str
    url: str
    boxes: Sequence[tuple[int, str]] = ()  # Each one's number, and its place as CSS.


def samples_page(shown: Sequence[View | Problem]) -> str:
    return render("data/tools/page.html.jinja", shown=shown, figures=_figures, printable=printable)


def _figures(sample: Conversation) -> Iterator[_Figure]:
    for number, entry in enumerate(sample.images):
        image = load_image(entry, sample.pixel_cap)
        boxes = [(count, _place(box)) for count, box in enumerate(sample.boxes, 1) if box["image"] == number]
        caption = f"Image {number + 1}, {image.width} x {image.height}"
        yield _Figure("still", caption, thumbnail_url(image, _IMAGE_SIDE), boxes)
    for video in sample.videos:
        for frame, seconds in zip(load_frames(video), video["clip"]["seconds"], strict=True):
            yield _Figure("frame", f"{seconds:.2f} s", thumbnail_url(Image.fromarray(frame), _FRAME_SIDE))


def _place(box: Box) -> str:
    left, top, right, bottom = (min(max(value / 10, 0), 100) for value in (box["box"] * 2)[:4])  # A point is empty.
    return f"left:{left:g}%;top:{top:g}%;width:{right - left:g}%;height:{bottom - top:g}%"
