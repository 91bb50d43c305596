"""What each of Energon's sample types teaches, as a row of ours. Media are the names of a sample's parts."""

import itertools
from collections.abc import Callable, Container
from typing import Any

from megatron import energon
from megatron.energon.flavors.vqa_and_ocr import VQAOCRSample

from vlmkit.data.conversation import SampleError
from vlmkit.data.readers.record import CaptionPrompt, Plain, as_list, as_text, is_number, quoted

Row = dict[str, Any]
_OCR_PROMPT = "Read the text in this image."


@energon.edataclass
class ChatMLSample(energon.Sample):
    """The fields of Megatron-Bridge's type, whose own module is never imported."""

    conversation: Any
    imgs: Any = None
    videos: Any = None


def _question(sample: Any, parts: Container[str]) -> Row:
    kind = "video" if isinstance(sample, energon.VidQASample) else "image"
    answer_key = "answers" if isinstance(sample.answers, list) else "answer"
    row = {"question": sample.context, answer_key: sample.answers, "answer_weights": sample.answer_weights}
    return row | {kind: getattr(sample, kind)}


def _choice(sample: energon.MultiChoiceVQASample, parts: Container[str]) -> Row:
    choices, index = sample.choices, as_text(sample.correct_choice_idx).strip()
    if not (isinstance(choices, list) and index.isdecimal() and int(index) < len(choices)):
        raise SampleError(f"its correct_choice_idx {quoted(index)} is no place, from 0, in {quoted(choices)}; mend it")
    return {"image": sample.image, "question": sample.context, "options": choices, "correct_choice_idx": int(index)}


def _ocr(sample: energon.OCRSample, parts: Container[str]) -> Row:
    return {"image": sample.image, "question": _OCR_PROMPT, "answer": sample.text}


def _caption(sample: energon.CaptioningSample, parts: Container[str]) -> Row:
    return {"image": sample.image, "caption": sample.caption}


def _class(sample: energon.ImageClassificationSample, parts: Container[str]) -> Row:
    return {"image": sample.image, "caption": sample.label_name or as_text(sample.label).strip()}


def _chat(sample: ChatMLSample, parts: Container[str]) -> Row:
    return {"conversations": sample.conversation, "images": sample.imgs, "videos": sample.videos}


def _interleaved(sample: energon.InterleavedSample, parts: Container[str]) -> Row:
    return _in_turns(as_list(sample.sequence), parts)


def _similar(sample: energon.SimilarityInterleavedSample, parts: Container[str]) -> Row:
    """Each image goes before the text that it matches best. With nothing to tell, all go first."""
    images, texts, places = as_list(sample.images), as_list(sample.texts), sample.matched_text_indices
    if places is None and sample.similarity_matrix is not None:
        rows = as_list(sample.similarity_matrix)
        if not all(isinstance(row, list) and row and all(map(is_number, row)) for row in rows):
            raise SampleError("its similarity_matrix is no JSON list of numbers for each image; write it as one")
        places = [row.index(max(row)) for row in rows]
    places = [0] * len(images) if places is None else as_list(places)
    if texts and (len(places) != len(images) or not all(place in range(len(texts)) for place in places)):
        raise SampleError(f"its matched texts {quoted(places)} are not one of its texts for each image; mend them")
    sequence = []
    for number, text in enumerate(texts):
        sequence += [*(image for image, place in zip(images, places, strict=True) if place == number), text]
    return _in_turns(sequence, {*filter(lambda image: isinstance(image, str), images)})


def _in_turns(sequence: list[Any], images: Container[str]) -> Row:
    """The text after each run of images is the answer to them. Text before the first is what the user says."""
    turns: list[Row] = []
    for is_image, run in itertools.groupby(sequence, lambda item: isinstance(item, str) and item in images):
        if is_image:
            content: list[Any] = [{"type": "image", "image": name} for name in run]
        else:
            content = [Plain("\n".join(map(as_text, run)))]
        if is_image and len(turns) == 1:
            turns[0]["content"] += content
        elif is_image:
            turns.append({"role": "user", "content": [*content, CaptionPrompt()]})
        else:
            turns.append({"role": "assistant" if turns else "user", "content": content})
    if len(turns) < 2:
        raise SampleError(
            "has no text that follows an image, so nothing to learn; name its image parts in the sequence"
        )
    return {"messages": turns}


# By name: the class, and what makes a row of it.
SAMPLE_TYPES: dict[str, tuple[Any, Callable[[Any, Container[str]], Row]]] = {
    kind.__name__: (kind, as_row)
    for kind, as_row in (
        (energon.VQASample, _question),
        (energon.VidQASample, _question),
        (VQAOCRSample, _question),
        (energon.MultiChoiceVQASample, _choice),
        (energon.OCRSample, _ocr),
        (energon.CaptioningSample, _caption),
        (energon.ImageClassificationSample, _class),
        (energon.InterleavedSample, _interleaved),
        (energon.SimilarityInterleavedSample, _similar),
        (ChatMLSample, _chat),
    )
}


def is_unread(kind: str, field: str) -> bool:
    """Whether the type's row leaves this field out."""
    is_layout = field.startswith(("block_", "lines_", "words_", "chars_"))
    return is_layout or (kind, field) in (
        ("VQAOCRSample", "text"),
        ("SimilarityInterleavedSample", "audio"),
        ("SimilarityInterleavedSample", "video"),
    )
