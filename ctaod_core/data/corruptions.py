"""The corruptions of COCO-C, applied to the original image and seeded per image."""

import numpy as np
from PIL import Image

from ctaod_core.data.images import encode_losslessly
from ctaod_core.errors import InputError
from ctaod_core.hashing import derive_seed

CLEAN = "clean"
BENCHMARK_CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
VALIDATION_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
CORRUPTIONS = BENCHMARK_CORRUPTIONS + VALIDATION_CORRUPTIONS
MIN_SIDE = 32

_OWN_GENERATOR = {"impulse_noise", "glass_blur"}  # these ignore NumPy's global seed


def corrupt(image: Image.Image, image_id: str, corruption: str, severity: int, seed: int) -> bytes:
    """The corrupted image as PNG. Not thread-safe: the library draws from NumPy's global generator."""
    import imagecorruptions

    if min(image.size) < MIN_SIDE:
        raise InputError(f"image {image_id}: corruptions need sides of at least {MIN_SIDE} pixels")
    image_seed = derive_seed(seed, corruption, image_id)
    options = {"seed": image_seed} if corruption in _OWN_GENERATOR else {}
    callers_state = np.random.get_state()
    np.random.seed(image_seed)
    try:
        pixels = imagecorruptions.corrupt(np.asarray(image), severity, corruption, **options)
    finally:
        np.random.set_state(callers_state)
    return encode_losslessly(Image.fromarray(pixels))
