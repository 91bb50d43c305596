"""A conversation, whatever file it came from."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, NotRequired, Self, TypedDict

from megatron.energon import Sample, edataclass

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
FOR_PROMPTS = "Prompts alone suit objective=grpo, with a reward function of your own"


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or could not print."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class SampleError(Exception):
    """Why one sample cannot be used, and the way out."""


@dataclass(frozen=True)
class Problem:
    file: str
    line: int  # In a table the row, and in a shard the sample, from 1.
    reason: str

    @classmethod
    def at(cls, file: str, line: int, entry: int, error: SampleError) -> Self:
        return cls(file, line, f"entry {entry}: {error}" if entry else str(error))

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}: {self.reason}").replace("\n", "\\n")


class Extract(TypedDict):
    """Bytes that were embedded in a user's file, and now lie in the cache."""

    file: str
    start: int
    size: int


class ShardPart(TypedDict):
    shard: str
    sample: int
    part: str
    span: NotRequired[list[int]]  # Its start and size, in a tar that has no index.


Media = str | bytes | Extract | ShardPart  # A str is an absolute path.


class Clip(TypedDict):
    """The frames of a video that the model sees."""

    picks: list[list[int]]  # In a file, each frame's keyframe and its own time stamp. Empty for a list of frames.
    seconds: list[float]
    height: int
    width: int
    max_pixels: NotRequired[int]


class VideoSettings(TypedDict, total=False):
    """What a sample says about one video, under the names that a content part has."""

    video_start: float  # In seconds.
    video_end: float
    fps: float  # Frames to take for each second of a file.
    max_frames: int
    max_pixels: int


class Video(TypedDict):
    source: Media | list[Media]  # A file, or frames.
    fps: float | None  # Of a list of frames.
    settings: NotRequired[VideoSettings]
    clip: NotRequired[Clip]  # Chosen when the sample is fitted.


class VideoPlace(TypedDict):
    type: Literal["video"]


class Box(TypedDict):
    type: Literal["box"]
    box: list[float]  # x1, y1, x2, y2; or x, y for a point.
    image: int
    units: Literal["pixels", "fractions", "thousandths"]


VIDEO: Final = VideoPlace(type="video")
TurnPart = str | None | VideoPlace | Box  # None is where an image goes. Fitting a sample turns its boxes into text.


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class Turn(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[TurnPart]
    calls: NotRequired[list[ToolCall]]
    loss: NotRequired[bool]  # False leaves an assistant turn unsupervised.
    open: NotRequired[bool]  # It stands for the answer to a prompt that has none.


def is_supervised(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("loss", True)


def count_places(turns: list[Turn], place: VideoPlace | None) -> int:
    return sum(turn["parts"].count(place) for turn in turns)


@edataclass
class Conversation(Sample):
    """The Energon sample type that our task encoders take."""

    turns: list[Turn]
    images: list[Media]  # In the order of their places in the turns, as the videos are.
    file: str
    line: int
    entry: int = 0  # In a JSON array, where one line can hold many.
    videos: list[Video] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    pixel_cap: int | None = None  # What each image and frame is shrunk to, to meet the sample's budget.
    sizes: list[list[int]] = field(default_factory=list)  # Each image's height and width; set by fitting.
    references: list[str] = field(default_factory=list)  # All accepted last answers, if the sample lists them.
    columns: dict[str, Any] = field(default_factory=dict)  # Its own keys, for scorers.
    rejected: list[Turn] = field(default_factory=list)  # Of a pair: the rival of the turns from the first supervised.
    boxes: list[Box] = field(default_factory=list)  # To draw; set by fitting, and not stored.
    image_tokens: list[int] = field(default_factory=list)  # Of each image and still; set by fitting, and not stored.
    notes: list[str] = field(default_factory=list)  # What the user should know was done to it; not stored.

    @classmethod
    def of(cls, turns: list[Turn], images: list[Media], file: str, line: int, **optional: Any) -> Self:
        fields: dict[str, Any] = {"__key__": f"{file}:{line}", "__restore_key__": ()}
        return cls(turns=turns, images=images, file=file, line=line, **fields, **optional)

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line} (entry {self.entry})" if self.entry else f"{self.file}:{self.line}"

    def problem(self, error: SampleError) -> Problem:
        return Problem.at(self.file, self.line, self.entry, error)

    def media(self) -> list[Media]:
        sources = [video["source"] for video in self.videos]
        return self.images + [each for source in sources for each in (source if isinstance(source, list) else [source])]

    def with_media(self, change: Callable[[Media], Media]) -> Self:
        def changed(video: Video) -> Video:
            source = video["source"]
            return {**video, "source": list(map(change, source)) if isinstance(source, list) else change(source)}

        return replace(self, images=list(map(change, self.images)), videos=list(map(changed, self.videos)))

    def to_record(self) -> bytes:
        names = ("entry", "videos", "tools", "pixel_cap", "sizes", "references", "columns", "rejected")
        optional = {name: getattr(self, name) for name in names}
        record = {"turns": self.turns, "images": self.images, "file": self.file, "line": self.line}
        return json.dumps(record | {name: value for name, value in optional.items() if value}).encode()


def first_turns(sample: Conversation, end: int) -> Conversation:
    turns = sample.turns[:end]
    images, videos = sample.images[: count_places(turns, None)], sample.videos[: count_places(turns, VIDEO)]
    references = [] if sample.turns[end:] else sample.references
    return replace(sample, turns=turns, images=images, videos=videos, references=references, notes=list(sample.notes))


def rejected_side(pair: Conversation) -> Conversation:
    return replace(pair, turns=pair.turns[: supervised_turns(pair)[0]] + pair.rejected, rejected=[])


def supervised_turns(sample: Conversation) -> list[int]:
    """Return their places, having checked that there is something to learn."""
    places = [place for place, turn in enumerate(sample.turns) if is_supervised(turn)]
    if not places and any(turn["role"] == "assistant" for turn in sample.turns):
        raise SampleError("has the loss off in every assistant turn, so nothing is supervised; turn one on")
    if not places:
        raise SampleError(f"has no assistant turn, so nothing is supervised; add the answer. {FOR_PROMPTS}")
    for turn in (sample.turns[place] for place in places):
        if not {"calls", "open"} & turn.keys() and not any(
            not isinstance(part, str) or part.strip() for part in turn["parts"]
        ):
            raise SampleError("has an empty assistant turn, so nothing is supervised there; add the answer")
    return places
