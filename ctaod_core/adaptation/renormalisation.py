"""Methods without a backward pass, which mix each batch's statistics into the batch norms'."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.adaptation.method import Context, Method, Step
from ctaod_core.adaptation.parts import Part, wrap
from ctaod_core.adaptation.taps import Taps
from ctaod_core.data.records import Detections, Images


class _MixedNorm(nn.Module):
    def __init__(self, norm: Any, taps: Taps, share: Tensor) -> None:
        super().__init__()
        self.norm, self._taps, self._share = norm, taps, share

    def forward(self, maps: Tensor) -> Tensor:
        norm, images = self.norm, self._taps.images
        assert images is not None
        height, width = maps.shape[2:]
        inside = (
            images.mask(height, width, images.pixels.shape[2] // height).flatten().float()
        )  # (B * h * w,)
        with torch.autocast(maps.device.type, enabled=False):
            # Centred on the stored mean, so that one pass gives a variance without cancellation.
            offsets = maps.permute(0, 2, 3, 1).flatten(0, 2) - norm.running_mean
            cells = inside.sum()
            shift = inside @ offsets / cells
            variance = (inside @ offsets.square_() - cells * shift.square()) / (cells - 1).clamp(min=1)
            mixed = torch.stack(
                [
                    norm.running_mean + self._share * shift,
                    norm.running_var.lerp(variance.clamp(min=0), self._share),
                ]
            )
        self._taps.found.append(mixed)
        output = functional.batch_norm(maps, mixed[0], mixed[1], norm.weight, norm.bias, eps=norm.eps)
        return (
            norm.act(output) if hasattr(norm, "act") else output
        )  # timm joins some norms with their activation


class Renormalising(Method):
    """It changes every batch norm of the backbone but the stem's."""

    remembers: ClassVar[bool]  # whether the mixed statistics replace the stored ones

    @abstractmethod
    def share(self, images: int, batch: int) -> float:
        """The weight of a batch's own statistics. `batch` counts from 1."""

    @classmethod
    def needed_part(cls, settings: Any) -> Part:
        return Part.BATCH_NORMS

    def reads_backbone_layers(self) -> bool:
        return True

    def build_state(self, context: Context) -> nn.Module:
        self._taps, self._share = Taps(), torch.zeros((), device=context.runtime.device)
        self._norms: list[Any] = Part.BATCH_NORMS.within(self.detector.backbone)[1:]
        wrap(self.detector.backbone, self._norms, lambda norm: _MixedNorm(norm, self._taps, self._share))
        self._measure = self.accelerated(self._plain_measure, lambda result: result[1][-1])
        state = nn.ModuleList(self._norms if self.remembers else [])
        state.register_buffer("batches", batches := torch.tensor(0))
        self._batches = batches
        return state

    def predict(self, images: Images) -> Detections:
        return self._mixed(images)[0]

    @torch.no_grad()
    def step(self, images: Images) -> Step:
        detections, statistics = self._mixed(images)
        finite = torch.cat(statistics, 1).isfinite().all()
        for norm, mixed in zip(self._norms, statistics, strict=True) if self.remembers else ():
            for stored, new in zip((norm.running_mean, norm.running_var), mixed, strict=True):
                stored.copy_(torch.where(finite, new, stored))
        self._batches += 1
        return Step(detections, False, {"non_finite": ~finite})

    @torch.no_grad()
    def _mixed(self, images: Images) -> tuple[Detections, list[Tensor]]:
        self._share.fill_(self.share(len(images.pixels), int(self._batches) + 1))
        return self._measure(images)[0]

    def _plain_measure(self, images: Images) -> tuple[Detections, list[Tensor]]:
        with self._taps.listening(images) as statistics:
            return self._detect(images), statistics[: len(self._norms)]
