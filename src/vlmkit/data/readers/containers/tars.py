"""Read a WebDataset tar that has no index. Nothing is unpacked to disk, and no link is followed."""

import itertools
import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from webdataset.tariterators import base_plus_ext

from vlmkit.data.conversation import Media, Problem, SampleError, ShardPart
from vlmkit.data.paths import MAX_RECORD_CHARACTERS, MAX_SAMPLE_BYTES
from vlmkit.data.readers.containers.parts import is_text_part, part_value, sample_of_parts
from vlmkit.data.readers.containers.streams import codec_of, open_bytes
from vlmkit.data.readers.record import BrokenFile, RawSample, ReadRecord, Record, TableHints, quoted

_BY_PRODUCT = re.compile(r"(^|/)(\._|\.DS_Store$|__[^/]*__($|/))")  # Of macOS, and WebDataset's own metadata.
_LONGEST_HEADER = 2**20  # Bytes, of a long name or of extended attributes.


class _Member(tarfile.TarInfo):
    """tarfile would take a damaged or missing header for the end of the archive, and read a header of any size."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(error) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (not self.isreg() and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def read_tar(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    file, is_packed, keys = str(path), bool(codec_of(path)), set[str]()
    number = 1
    try:
        mode: Any = "r|" if is_packed else "r:"
        with open_bytes(path) as stream, tarfile.open(fileobj=stream, mode=mode, tarinfo=_Member) as archive:
            for key, members in itertools.groupby(_members(archive), lambda member: _split_name(member)[0]):
                if key in keys:
                    reason = f"the files of {quoted(key)} lie apart; pack them again with `tar --sort=name`"
                    yield BrokenFile(file, number, reason)
                    return
                keys.add(key)
                try:
                    sample, size = _sample(archive, members, None if is_packed else (file, number - 1))
                    yield ReadRecord(file, number, 0, size, sample)
                except SampleError as error:
                    yield Problem(file, number, str(error))
                number += 1
    except tarfile.TarError as error:
        yield BrokenFile(file, number, f"is damaged or cut short ({error}); copy it again")


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
        if not member.isdir() and not _BY_PRODUCT.search(member.name):
            yield member


def _split_name(member: tarfile.TarInfo) -> tuple[str, str]:
    key, part = base_plus_ext(member.name)
    return key or member.name, (part or "").lower()


def _sample(
    archive: tarfile.TarFile, members: Iterable[tarfile.TarInfo], place: tuple[str, int] | None
) -> tuple[RawSample, int]:
    """With the `place` of a sample in a plain tar, its media stay where they are. Also return the bytes read."""
    values: dict[str, Any] = {}
    media: dict[str, Media] = {}
    size = 0
    for member in members:
        name, part = member.name, _split_name(member)[1]
        if name.startswith("/") or ".." in name.split("/") or not member.isreg() or member.issparse():
            raise SampleError(f"{quoted(name)} is no plain file inside the archive; pack the file itself")
        if part in values:
            raise SampleError(f"the archive has {quoted(name)} twice; keep one")
        size += member.size
        if size > MAX_SAMPLE_BYTES or (is_text_part(part) and member.size > MAX_RECORD_CHARACTERS):
            limits = f"{MAX_SAMPLE_BYTES:,} bytes for a sample, or {MAX_RECORD_CHARACTERS:,} for a text"
            raise SampleError(f"{quoted(name)} passes the limit of {limits}; keep large media in files of their own")
        if is_text_part(part):
            values[part] = part_value(part, _content(archive, member))
            continue
        values[part] = part
        if place:
            media[part] = ShardPart(shard=place[0], sample=place[1], part=part, span=[member.offset_data, member.size])
        else:
            media[part] = _content(archive, member)
        media[name] = media[posixpath.basename(name)] = media[part]  # A row may give the file's whole name.
    return sample_of_parts(values, media, is_sealed=True), size


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = archive.extractfile(member)
    assert stream, "it is a plain file"
    return stream.read()
