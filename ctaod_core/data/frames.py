"""Images as programs hold them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ctaod_core.data.files import reading
from ctaod_core.data.images import as_rgb, decode
from ctaod_core.errors import InputError


def frame_image(frame: Any) -> Image.Image:
    """From a file, a Pillow image, an RGB array (H, W, 3) or a tensor (3, H, W); or a grey one of either."""
    if isinstance(frame, str | Path):
        with reading(path := Path(frame).expanduser()):
            return decode(path.read_bytes(), str(frame))
    if isinstance(frame, Image.Image):
        return as_rgb(frame)
    if not isinstance(frame, np.ndarray | torch.Tensor):
        raise InputError(
            f"a frame is a path, a Pillow image, an array or a tensor, not {type(frame).__name__}"
        )
    pixels = frame
    if isinstance(pixels, torch.Tensor):
        pixels = pixels.detach().cpu()
        pixels = (pixels.float() if pixels.is_floating_point() else pixels).numpy()
        pixels = np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 else pixels
    if not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise InputError(
            f"a frame is an array (H, W, 3) or a tensor (3, H, W), not one of shape {tuple(frame.shape)}; "
            "give several frames as a list"
        )
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise InputError(f"a frame holds uint8, or floats from 0 to 1; this {frame.dtype} one does not")
    return as_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
