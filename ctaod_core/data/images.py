"""Decoding and resizing of single images."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ctaod_core.errors import InputError

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")
_QUARTER_TURNS = {5, 6, 7, 8}  # EXIF orientations that swap width and height


@contextmanager
def opened(source: bytes | Path, name: str) -> Iterator[Image.Image]:
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            yield image
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError(f"{name}: not an image in any of these formats: {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: cannot decode this image: {error}") from error


def _is_turned(image: Image.Image) -> bool:
    # Asking a PNG for metadata that it has not shown yet would decode all of it.
    return (image.format != "PNG" or "exif" in image.info) and (
        image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    )


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow reports a TIFF's size upright already.
    return image.size if _is_turned(image) and image.format != "TIFF" else image.size[::-1]


def file_size(path: Path) -> tuple[int, int]:
    """Height and width as displayed, from the header alone."""
    with opened(path, str(path)) as image:
        return _upright_size(image)


def checked_size(encoded: bytes, name: str) -> tuple[int, int, bool]:
    """Height and width as displayed, and whether it is stored on its side. Finds a truncated file."""
    with opened(encoded, name) as image:
        height, width = _upright_size(image)
        turned = (width, height) != image.size
        image.draft(None, (1, 1))  # JPEG only: decode at an eighth of the size
        image.load()
    return height, width, turned


def decode(encoded: bytes, name: str, size: tuple[int, int] | None = None) -> Image.Image:
    """An 8-bit RGB image: upright, unless the annotated height and width are those of the stored pixels."""
    with opened(encoded, name) as image:
        as_stored = size == image.size[::-1] != _upright_size(image)
        if not as_stored and (image.format != "PNG" or "exif" in image.info):
            ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return as_rgb(image)


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def image_digest(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:32]


def encode_losslessly(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


class Sides(NamedTuple):
    """The size at which a detector sees images."""

    short_side: int
    long_side: int | None = None
    is_square: bool = False

    def of(self, height: int, width: int) -> tuple[int, int]:
        if self.is_square:
            return self.short_side, self.short_side
        return resized_size(height, width, self.short_side, self.long_side)


def resized_size(height: int, width: int, short_side: int, long_side: int | None = None) -> tuple[int, int]:
    """The size with this short side, unless the other would pass `long_side`: by default 5/3 of it."""
    long_cap = long_side or short_side * 5 // 3
    target, side = short_side, min(height, width)
    if max(height, width) * short_side > long_cap * side:
        target, side = long_cap, max(height, width)
    return max(height * target // side, 1), max(width * target // side, 1)
