"""Read a folder of images or videos, with a text beside each, or with a subfolder for each class."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vlmkit.data.conversation import SampleError
from vlmkit.data.paths import MAX_RECORD_CHARACTERS, MEDIA_SUFFIXES, VIDEO_SUFFIXES, natural_order, suffix_of
from vlmkit.data.readers.containers.parts import part_value, sample_of_parts
from vlmkit.data.readers.record import ClassName, RawSample, Record
from vlmkit.data.splits import SIDECAR_SUFFIXES

_YOLO_LINE = re.compile(r"\d+( [01]\.\d+){4}")
_NO_CLASSES = ("images", "image", "imgs", "img", "photos", "pictures", "videos", "data")


@dataclass(frozen=True)
class MediaRecord(Record):
    sidecars: dict[str, Path]  # By their suffix.
    label: str | None

    def read(self) -> RawSample:
        values = {suffix: part_value(suffix, _content(file)) for suffix, file in self.sidecars.items()}
        if _YOLO_LINE.match(values.get("txt", "")):
            raise SampleError("the text beside it holds YOLO boxes, and no caption; export the boxes as COCO")
        name = Path(self.file).name
        sample = sample_of_parts(values, {name: self.file})
        sample.fields["video" if suffix_of(name) in VIDEO_SUFFIXES else "image"] = name
        if self.label:
            sample.fields["label"] = ClassName(self.label)
        return sample


def _content(file: Path) -> bytes:
    try:
        if not file.is_file() or file.stat().st_size > MAX_RECORD_CHARACTERS:
            raise SampleError(f"{file.name} is no file within the limit of {MAX_RECORD_CHARACTERS:,} bytes; replace it")
        return file.read_bytes()
    except OSError as error:
        raise SampleError(f"{file.name} cannot be read ({error.strerror}); check its permissions") from None


def read_media(files: Sequence[Path], root: Path) -> Iterator[Record]:
    """`files` are the media under `root`, and the texts beside them."""
    media = sorted((str(file) for file in files if suffix_of(file.name) in MEDIA_SUFFIXES), key=natural_order)
    texts = {
        (str(file.with_suffix("")), suffix_of(file.name)): file
        for file in files
        if suffix_of(file.name) in SIDECAR_SUFFIXES
    }
    folders = {name.rpartition("/")[0] for name in media}
    above = Path(os.path.commonpath(folders)) if len(folders) > 1 else root
    for name in media:
        file = Path(name)
        keys = [(stem, suffix) for stem in (name, str(file.with_suffix(""))) for suffix in SIDECAR_SUFFIXES]
        is_class = not texts and file.parent.parent == above and file.parent.name.lower() not in _NO_CLASSES
        sidecars = {key[1]: texts[key] for key in keys if key in texts}
        yield MediaRecord(name, 1, 0, 0, sidecars, file.parent.name if is_class else None)
