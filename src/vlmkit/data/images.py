"""Open an image file as the upright RGB picture that a viewer would show."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vlmkit.data.conversation import SampleError

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_SIDEWAYS = (5, 6, 7, 8)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except FileNotFoundError:
        raise SampleError(
            f"there is no image {path}; relative paths start at the file's folder, or at data.media_root"
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SampleError(f"the image {path} cannot be read ({error}); replace it") from None


def upright_size(path: str) -> tuple[int, int]:
    """Return height and width from the header. Only a file that lacks its format's ending is decoded, to check it."""
    with _opened(path) as image:
        if (ending := _ENDINGS.get(image.format or "")) and not _ends_with(path, ending):
            image.load()
        # PNG's own getexif decodes the whole image, to look for a late chunk that almost no file has.
        sideways = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _SIDEWAYS and image.format != "TIFF"
        return (image.width, image.height) if sideways else (image.height, image.width)


def _ends_with(path: str, ending: bytes) -> bool:
    with Path(path).open("rb") as stream:
        stream.seek(-len(ending), os.SEEK_END)
        return stream.read() == ending


def load_image(path: str) -> Image.Image:
    with _opened(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip.
            image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
