"""Open an image as the upright RGB picture that a viewer would show."""

import base64
import contextlib
import functools
import io
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from vlmkit.base.errors import alternatives
from vlmkit.data.conversation import Media, SampleError
from vlmkit.data.media.files import media_name, open_media
from vlmkit.data.paths import MAX_IMAGE_PIXELS

Size = tuple[int, int]  # Height and width.

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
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


@contextlib.contextmanager
def _opened(media: Media) -> Iterator[tuple[Image.Image, BinaryIO]]:
    try:
        with open_media(media, "image") as stream, Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image, stream
    except Image.DecompressionBombError:
        limit = f"more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
        raise SampleError(f"the image {media_name(media)} has {limit}; shrink it") from None
    except UnidentifiedImageError:
        raise SampleError(
            f"the image {media_name(media)} cannot be read as {alternatives(_FORMATS)}; convert or replace it"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise SampleError(f"the image {media_name(media)} cannot be read ({error}); replace it") from None


def upright_size(media: Media) -> Size:
    """Read the header. Only a file that lacks its format's ending is decoded, to check it."""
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
        return (image.width, image.height) if _orientation(image) in _SIDEWAYS else (image.height, image.width)


def _orientation(image: Image.Image) -> int:
    """Pillow turns a TIFF itself. Its `exif_transpose` also rewrites the EXIF block, and raises on odd tags."""
    # PNG's own getexif decodes the whole image, to look for a late chunk that almost no file has.
    return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def load_image(media: Media, pixel_cap: int | None = None) -> Image.Image:
    with _opened(media) as (opened, _):
        turn = _UPRIGHTING.get(_orientation(opened))
        image = opened if turn is None else opened.transpose(turn)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip.
            image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    height, width = capped((image.height, image.width), pixel_cap)
    return image if image.size == (width, height) else image.resize((width, height), Image.Resampling.BICUBIC)


def thumbnail_url(image: Image.Image, side: int) -> str:
    """Shrink the image in place, and return it as a data URL."""
    image.thumbnail((side, side))
    image.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def capped(size: Size, pixel_cap: int | None) -> Size:
    """Shrink a size to at most that many pixels, keeping its shape."""
    height, width = size
    if pixel_cap is None or height * width <= pixel_cap:
        return size
    scale = (pixel_cap / (height * width)) ** 0.5
    return max(1, int(height * scale)), max(1, int(width * scale))
