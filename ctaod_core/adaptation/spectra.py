"""An image's appearance as a few numbers, and the filter that changes them. No detector is involved.

An appearance is (APPEARANCE,): the log power of luma in each band, that of chroma, and the mean colour.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ctaod_core.data.records import Images

BANDS = 12  # half an octave apart, from a period of 90 pixels to one of 2
APPEARANCE = 2 * BANDS + 3
LUMA, CHROMA, COLOUR = slice(BANDS), slice(BANDS, 2 * BANDS), slice(2 * BANDS, None)

_COLOUR_UNIT = 48  # grey levels: images then differ in mean colour about as much as in log power
WHITE = 255 * math.sqrt(3) / _COLOUR_UNIT  # its mean luma, the first of `COLOUR`
_LEAST_POWER = 0.01  # an eighth of what rounding to 8 bits adds
_LEAST_FREQUENCY = 0.008  # per pixel; anything slower is the scene's layout
_MARGIN = 16


class Spectrum(NamedTuple):
    waves: Tensor  # (3, H, W // 2 + 1) complex, of the image with its margins and without its mean
    mean: Tensor  # (3,)
    appearance: Tensor


class _Bands(NamedTuple):
    shares: Tensor  # (BANDS, frequencies): each frequency lies between two bands
    weights: Tensor  # (frequencies,) they even out the fall of a natural image's power within a band
    totals: Tensor  # (BANDS,) of the weights


@functools.cache
def _opponent_colours(device: torch.device) -> Tensor:
    """(3, 3), orthonormal: from RGB to luma and two chromas."""
    axes = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]], device=device)
    return axes / axes.norm(dim=1, keepdim=True)


@functools.lru_cache(maxsize=8)
def _bands(height: int, width: int, device: torch.device) -> _Bands:
    vertical, horizontal = torch.fft.fftfreq(height, device=device), torch.fft.rfftfreq(width, device=device)
    frequency = torch.hypot(vertical[:, None], horizontal).flatten()
    position = (BANDS - 1 + 2 * (2 * frequency).log2()).clamp(0, BANDS - 1)
    shares = (1 - (position - torch.arange(BANDS, device=device)[:, None]).abs()).clamp(min=0)
    weights = frequency.square() * (frequency > _LEAST_FREQUENCY)
    return _Bands(shares, weights, (shares @ weights).clamp(min=1e-12))


@functools.lru_cache(maxsize=1024)
def _margins(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Indices that mirror a side beyond its ends, and a window that fades there, so that no edge rings."""
    places = torch.arange(32 * math.ceil(length / 32) + 2 * _MARGIN, device=device) - _MARGIN
    mirrored = places % (2 * length)
    outside = torch.maximum(-places, places - length + 1).clamp(0, _MARGIN)
    return torch.minimum(mirrored, 2 * length - 1 - mirrored), (outside * math.pi / 2 / _MARGIN).cos() ** 2


def spectra_of(images: Images) -> list[Spectrum]:
    """Each image alone, so that neither its batch nor the padding matters."""
    return [
        _spectrum(pixels, *size) for pixels, size in zip(images.pixels, images.sizes.tolist(), strict=True)
    ]


def _spectrum(pixels: Tensor, height: int, width: int) -> Spectrum:
    device = pixels.device
    (rows, vertical), (columns, horizontal) = _margins(height, device), _margins(width, device)
    framed = pixels.contiguous().index_select(1, rows).float()
    framed = framed.gather(2, columns.expand(3, len(rows), -1))
    values = (_opponent_colours(device) @ framed.flatten(1)).view_as(framed)
    mean = values[:, _MARGIN : _MARGIN + height, _MARGIN : _MARGIN + width].mean((1, 2))
    waves = torch.fft.rfft2(values.sub_(mean[:, None, None]).mul_(vertical[:, None] * horizontal))
    bands = _bands(len(rows), len(columns), device)
    power = (waves.real.square().addcmul_(waves.imag, waves.imag)).flatten(1).mul_(bands.weights)
    power = power @ bands.shares.T / (bands.totals * vertical.square().sum() * horizontal.square().sum())
    logs = (torch.cat([power[0], power[1:].mean(0)]) + _LEAST_POWER).log()
    return Spectrum(waves, mean, torch.cat([logs, mean / _COLOUR_UNIT]))


def filtered(images: Images, spectra: list[Spectrum], changes: Tensor) -> Images:
    """With `changes` (B, APPEARANCE) added to their appearances, as far as 8 bits allow."""
    pixels, device = torch.zeros_like(images.pixels), images.pixels.device
    for target, spectrum, change, (height, width) in zip(
        pixels, spectra, changes.to(device, torch.float32), images.sizes.tolist(), strict=True
    ):
        shape = len(_margins(height, device)[0]), len(_margins(width, device)[0])
        gains = (change[: 2 * BANDS].view(2, BANDS) / 2 @ _bands(*shape, device).shares).exp_()
        values = torch.fft.irfft2(spectrum.waves * gains[[0, 1, 1]].view(spectrum.waves.shape), shape)
        # Half a level more, since the copy rounds down.
        mean = (spectrum.mean + _COLOUR_UNIT * change[COLOUR]) @ _opponent_colours(device) + 0.5
        colours = torch.addmm(mean[:, None], _opponent_colours(device).T, values.flatten(1)).clamp_(0, 255)
        inside = colours.view_as(values)[:, _MARGIN : _MARGIN + height, _MARGIN : _MARGIN + width]
        target[:, :height, :width] = inside
    return Images(pixels, images.sizes)
