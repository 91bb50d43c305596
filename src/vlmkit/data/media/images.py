"""Open the bytes of media wherever they are kept, and an image as the upright RGB picture that a viewer shows."""

import base64
import contextlib
import errno
import functools
import io
import os
import stat
import struct
import tarfile
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.itar_reader import ShardInfosITarReader
from megatron.energon.flavors.webdataset.structs import ShardInfo
from PIL import ExifTags, Image, UnidentifiedImageError

from vlmkit.base.errors import TOO_MANY_FILES, InputError, RunError, alternatives
from vlmkit.data.conversation import Extract, Media, SampleError, ShardPart
from vlmkit.data.paths import MAX_IMAGE_PIXELS

Size = tuple[int, int]  # Height and width.

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
_SAMPLE_FORMAT, _UNSIGNED = 339, (1,)  # A TIFF tag, and its default.
_FLOAT_SLACK = 1e-3  # Resizing and filters overshoot a little.
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_SIDEWAYS = (5, 6, 7, 8)
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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
        if "span" not in place:
            parts = read_shard_sample(place["shard"], place["sample"], lambda name: name == place["part"])
            return io.BytesIO((parts or {}).get(place["part"], b""))
        media = Extract(file=place["shard"], start=place["span"][0], size=place["span"][1])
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
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):  # No fault of the sample's.
                raise RunError(TOO_MANY_FILES) from None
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


@contextlib.contextmanager
def _opened(media: Media) -> Iterator[tuple[Image.Image, BinaryIO]]:
    try:
        with open_media(media, "image") as stream, Image.open(stream, formats=_formats(stream, media)) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image, stream
    except Image.DecompressionBombError:
        limit = f"more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
        raise SampleError(f"the image {media_name(media)} has {limit}; shrink it") from None
    except UnidentifiedImageError:
        raise SampleError(
            f"the image {media_name(media)} cannot be read as {alternatives([*_FORMATS, 'HEIC'])}; convert it"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        raise SampleError(f"the image {media_name(media)} cannot be read ({error}); replace it") from None


def _formats(stream: BinaryIO, media: Media) -> tuple[str, ...]:
    head = stream.read(64)
    stream.seek(0)
    if head[4:8] != b"ftyp" or head[8:12] not in _HEIF_BRANDS or b"avif" in head:
        return _FORMATS
    try:
        import pillow_heif
    except ImportError:  # No bad sample, or an index would remember it after the install.
        raise InputError(f"the image {media_name(media)} is HEIC; run `pip install 'vlmkit[heic]'`") from None
    pillow_heif.register_heif_opener(decode_threads=1)
    return ("HEIF",)


def upright_size(media: Media) -> Size:
    """Read the header. Only a file that lacks its format's ending, or has 32 bits, is decoded, to check it."""
    if isinstance(media, str):
        with contextlib.suppress(OSError, ValueError):  # Opening it says what is wrong.
            return _known_size(media, os.stat(media).st_ctime_ns)  # noqa: PTH116 - Path is slower.
    return _read_size(media)


@functools.lru_cache(1024)
def _known_size(path: str, changed: int) -> Size:
    """Question sets ask about one image on many lines in a row."""
    return _read_size(path)


def _read_size(media: Media) -> Size:
    with _opened(media) as (image, stream):
        if ending := _ENDINGS.get(image.format or ""):
            stream.seek(-len(ending), os.SEEK_END)
            if stream.read() != ending:
                image.load()
        if image.format == "TIFF" and image.mode in ("F", "I"):
            _in_8_bits(image)
        return (image.width, image.height) if _orientation(image) in _SIDEWAYS else (image.height, image.width)


def _orientation(image: Image.Image) -> int:
    """Pillow turns a TIFF itself. Its `exif_transpose` also rewrites the EXIF block, and raises on odd tags."""
    # PNG's own getexif decodes the whole image, to look for a late chunk that almost no file has.
    return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """`convert` would clip."""
    values = np.asarray(image)
    if (
        image.mode == "I"
        and image.format == "TIFF"
        and cast(Any, image).tag_v2.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED
    ):
        values = values.view(np.uint32)  # Pillow has only signed ones.
    has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    white = 65535 if has_16_bits else _white(values)
    return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))


def _white(values: np.ndarray) -> int:
    """Floats and 32-bit numbers state no range, so their values must tell."""
    low, high = values.min().item(), values.max().item()
    if low >= -_FLOAT_SLACK and high <= 1 + _FLOAT_SLACK:
        return 1
    if low >= 0 and high <= 255 and np.array_equal(values, np.rint(values)):
        return 255
    for white in (65535, int(np.iinfo(values.dtype).max)) if low >= 0 and values.dtype.kind != "f" else ():
        if white // 4 <= high <= white:
            return white
    raise ValueError(f"its values run from {low:g} to {high:g}, so white is not known: scale them from 0 to 1")


def _as_seen(opened: Image.Image) -> Image.Image:
    turn = _UPRIGHTING.get(_orientation(opened))
    image = _in_8_bits(opened) if opened.mode.startswith(("I", "F")) else opened
    image = image if turn is None else image.transpose(turn)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def image_bytes(image: Image.Image) -> bytes:
    """Return a Pillow image as a file that loses nothing."""
    try:
        _as_seen(image).save(encoded := io.BytesIO(), "PPM")
    except (OSError, ValueError) as error:
        raise SampleError(f"its Pillow image cannot be read ({error}); give another") from None
    return encoded.getvalue()


def load_image(media: Media, pixel_cap: int | None = None, enough: Size | None = None) -> Image.Image:
    """A JPEG may be decoded at a half, a quarter or an eighth of its size, as long as that leaves `enough`."""
    with _opened(media) as (opened, _):
        if enough:
            opened.draft(None, enough if _orientation(opened) in _SIDEWAYS else (enough[1], enough[0]))
        image = _as_seen(opened)
    height, width = capped((image.height, image.width), pixel_cap)
    return image if image.size == (width, height) else image.resize((width, height), Image.Resampling.BICUBIC)


def thumbnail_url(image: Image.Image, side: int) -> str:
    """Shrink the image in place, and return it as a data URL."""
    image.thumbnail((side, side))
    image.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def padded(size: Size, most_aspect: int | None) -> Size:
    """Widen a strip until its long side is at most so many times its short one."""
    least = -(-max(size) // most_aspect) if most_aspect else 0
    if min(size) < least and least * max(size) > MAX_IMAGE_PIXELS:
        raise SampleError(f"has a strip of {size[1]} x {size[0]} pixels, too long to be padded; cut it into pieces")
    return max(size[0], least), max(size[1], least)


def pad_strip(image: Image.Image, most_aspect: int) -> Image.Image:
    """With white, below it or to its right."""
    height, width = padded((image.height, image.width), most_aspect)
    if image.size == (width, height):
        return image
    canvas = Image.new("RGB", (width, height), "white")
    canvas.paste(image)
    return canvas


def capped(size: Size, pixel_cap: int | None) -> Size:
    """Shrink a size to at most that many pixels, keeping its shape."""
    height, width = size
    if pixel_cap is None or height * width <= pixel_cap:
        return size
    scale = (pixel_cap / (height * width)) ** 0.5
    return max(1, int(height * scale)), max(1, int(width * scale))
