"""Decoding and resizing of single images."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ctaod_core.errors import InputError

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")
_QUARTER_TURNS = {5, 6, 7, 8}  # EXIF orientations that swap width and height


@contextmanager
def _opened(encoded: bytes, name: str) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
        yield image
    except Image.UnidentifiedImageError:
        raise InputError(f"{name}: not an image in any of these formats: {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: cannot decode this image: {error}") from error


def checked_size(encoded: bytes, name: str) -> tuple[int, int]:
    """Height and width as displayed. Reads all the data, so that a truncated file is found now."""
    with _opened(encoded, name) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # JPEG only: decode at an eighth of the size
        image.load()
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return (width, height) if turned else (height, width)


def decode(encoded: bytes, name: str) -> Image.Image:
    """An upright 8-bit RGB image."""
    with _opened(encoded, name) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image if image.mode == "RGB" else image.convert("RGB")


def encode_losslessly(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def resized_size(height: int, width: int, short_side: int) -> tuple[int, int]:
    """The size whose short side is `short_side`, unless the long side would pass 5/3 of that."""
    long_cap = short_side * 5 // 3
    target, side = short_side, min(height, width)
    if max(height, width) * short_side > long_cap * side:
        target, side = long_cap, max(height, width)
    return max(height * target // side, 1), max(width * target // side, 1)
