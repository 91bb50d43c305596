"""Open the bytes of an image or a video, wherever they are kept."""

import contextlib
import io
import os
import stat
import tarfile
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.itar_reader import ShardInfosITarReader
from megatron.energon.flavors.webdataset.structs import ShardInfo

from vlmkit.data.conversation import Extract, Media, SampleError, ShardPart


def media_name(media: Media) -> str:
    """How a message goes on after "the image"."""
    if isinstance(media, str):
        return media
    if isinstance(media, dict) and "part" in media:
        return cast(ShardPart, media)["part"]
    return "embedded in the sample"


def open_media(media: Media, kind: str) -> BinaryIO:
    """`kind` is "image" or "video", for messages."""
    if isinstance(media, bytes):
        return io.BytesIO(media)
    if isinstance(media, str):
        return _open_file(media, kind)
    if "part" in media:
        place = cast(ShardPart, media)
        parts = read_shard_sample(place["shard"], place["sample"], lambda name: name == place["part"])
        return io.BytesIO((parts or {}).get(place["part"], b""))
    extract = cast(Extract, media)
    with _open_file(extract["file"], kind) as stream:
        stream.seek(extract["start"])
        return io.BytesIO(stream.read(extract["size"]))


def _open_file(path: str, kind: str) -> BinaryIO:
    # macOS stores accents apart from their letters, and its files keep that spelling when they are copied here.
    for name in [path] if path.isascii() else [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]:
        try:
            if not stat.S_ISREG(os.stat(name).st_mode):  # noqa: PTH116 - Path is slower.
                raise SampleError(f"the {kind} {path} is not a file; give the path of one")
            return open(name, "rb")  # noqa: PTH123
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise SampleError(f"the {kind} {path[:300]} cannot be opened ({reason}); check the path") from None
    raise SampleError(f"there is no {kind} {path}; relative paths start at the file's folder, or at data.media_root")


def read_shard_sample(
    shard: str, sample: int, wanted: Callable[[str], bool] | None = None, kept: Callable[[str], bool] | None = None
) -> dict[str, Any] | None:
    """Return the `wanted` parts of a sample as bytes by name, or None if its key is not `kept`."""
    path = Path(shard)
    info = ShardInfo(name=path.name, path=EPath(path), count=sample + 1)
    try:
        reader = ShardInfosITarReader(EPath(path.parent), [info], part_filter=wanted)
        with contextlib.closing(reader):
            parts = reader[sample]
    except (OSError, ValueError, LookupError, AssertionError, tarfile.TarError) as error:
        raise SampleError(f"the shard cannot be read ({error}); copy it again, or rerun `energon prepare`") from None
    if kept and not kept(parts["__key__"]):
        return None
    return {name: content for name, content in parts.items() if not name.startswith("__")}
