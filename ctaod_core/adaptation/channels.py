"""Each channel's moments where a backbone's batch norms were folded, and a correction of them.

Moments are (2, C): the mean and the mean square, of all tapped layers' channels in a row.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ctaod_core.adaptation.parts import wrap
from ctaod_core.adaptation.taps import Taps
from ctaod_core.data.records import Images
from ctaod_core.detectors.precision import FoldedNorm

_SAMPLING_PIXELS = 40  # about one cell in this distance is measured: images differ far more than samples
_LEAST_VARIANCE = 1e-3  # of the layer's mean variance, so that a dead channel is not blown up


class _Tap(nn.Module):
    def __init__(self, taps: Taps, number: int, correction: Tensor) -> None:
        super().__init__()
        self._taps, self._number, self._correction = taps, number, correction

    def forward(self, maps: Tensor) -> Tensor:
        if (images := self._taps.images) is None:
            return maps
        stride = images.pixels.shape[2] // maps.shape[2]
        step = _SAMPLING_PIXELS // stride | 1  # odd, so that it never falls in with a codec's blocks
        cells = maps.permute(0, 2, 3, 1)[:, ::step, ::step].float()  # (B, h, w, C)
        inside = images.mask(cells.shape[1], cells.shape[2], stride * step).flatten(2).float()
        inside, cells = inside / inside.sum(2, keepdim=True), cells.flatten(1, 2)
        with torch.autocast(maps.device.type, enabled=False):
            self._taps.found.append((self._number, torch.cat([inside @ cells, inside @ cells.square()], 1)))
        scale, offset = self._correction.to(maps.dtype)[..., None, None]
        return torch.addcmul(offset, maps, scale)


class Channels:
    def __init__(self, backbone: nn.Module, share: float, device: torch.device) -> None:
        """Rewires the backbone of a frozen copy, at the last `share` of its norms."""
        norms = [module for module in backbone.modules() if isinstance(module, FoldedNorm)]
        norms = norms[len(norms) - round(share * len(norms)) :]
        self._widths, self._taps = [norm.channels for norm in norms], Taps()
        self.count = sum(self._widths)
        self._correction = torch.tensor([[1.0], [0.0]], device=device).repeat(1, self.count)
        taps = {
            norm: _Tap(self._taps, number, self._correction.split(self._widths, 1)[number])
            for number, norm in enumerate(norms)
        }
        wrap(backbone, norms, taps.__getitem__)  # type: ignore[arg-type]

    def measured[Result](self, run: Callable[[Images], Result], images: Images) -> tuple[Result, Tensor]:
        """With the correction applied, and each image's moments (B, 2, C) from just before it."""
        with self._taps.listening(images) as found:
            result, by_layer = run(images), dict(reversed(found))
        none = self._correction.new_zeros(len(images.sizes), 2, 0)
        return result, torch.cat([none, *(by_layer[number] for number in range(len(self._widths)))], 2)

    def least_variances(self, source: Tensor) -> Tensor:
        layers = _variances(source).split(self._widths) if self.count else ()
        floors = [_LEAST_VARIANCE * layer.mean().expand_as(layer) for layer in layers]
        return torch.cat([source[0, :0], *floors]) + 1e-12

    def correct(self, own: Tensor, source: Tensor, floor: Tensor, strength: Tensor) -> None:
        """From now on, take means and log spreads this share of the way from `own` to the source's."""
        scale = ((_variances(source) + floor) / (_variances(own) + floor)) ** (strength / 2)
        self._correction.copy_(torch.stack([scale, own[0].lerp(source[0], strength) - scale * own[0]]))


def _variances(moments: Tensor) -> Tensor:
    return (moments[1] - moments[0].square()).clamp(min=0)
