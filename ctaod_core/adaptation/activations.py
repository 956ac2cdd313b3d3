"""Each channel's mean and variance at each position of the blocks' norm outputs, which ActMAD aligns.

Images differ in size, so each is centred on one grid: that of the source's median size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ctaod_core.adaptation.parts import Part, wrap
from ctaod_core.adaptation.statistics import SampleSettings, StatisticsKind
from ctaod_core.adaptation.taps import Taps, stride_of
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import index_dataset
from ctaod_core.data.streams import Segment, read_batches
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.precision import frozen_copy
from ctaod_core.errors import InputError
from ctaod_core.progress import Advance, no_progress
from ctaod_core.runtime import Runtime, keep_freed_memory

# From a layer's number, its (B, h, w, C) outputs on the grid and (B, h, w, 1) which of them are there.
Measure = Callable[[int, Tensor, Tensor], object]


class ActivationSettings(SampleSettings):
    layers: Literal["all", "later"] = "all"  # `later` is the second half, as in ActMAD's own code


@dataclass(frozen=True)
class ActivationStatistics:
    grid: tuple[int, int]  # height and width, in pixels
    moments: list[Tensor]  # (2, h, w, C) per layer: mean and unbiased variance, NaN under two images

    def to_bytes(self) -> bytes:
        tensors = {str(layer): moments for layer, moments in enumerate(self.moments)}
        return safetensors.torch.save({"grid": torch.tensor(self.grid), **tensors})

    @classmethod
    def from_bytes(cls, data: bytes) -> "ActivationStatistics":
        tensors = safetensors.torch.load(data)
        height, width = tensors.pop("grid").tolist()
        return cls((height, width), [tensors[str(layer)] for layer in range(len(tensors))])


class _TappedNorm(nn.Module):
    def __init__(
        self, norm: nn.Module, number: int, taps: Taps, grid: tuple[int, int], measure: Measure, prefix: int
    ) -> None:
        super().__init__()
        self._prefix = prefix
        self.norm, self._number, self._taps, self._grid, self._measure = norm, number, taps, grid, measure

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.norm(inputs)
        if (images := self._taps.images) is None:
            return output
        cells = (output if isinstance(self.norm, nn.LayerNorm) else output.permute(0, 2, 3, 1)).flatten(1, -2)
        cells = cells[:, self._prefix :]
        batch, count, channels = cells.shape
        stride = stride_of(count, images)
        own = -(-images.sizes // stride)  # (B, 2) cells of each image
        rows, columns = (
            torch.arange(length, device=own.device) + (own[:, axis, None] - length) // 2
            for axis, length in enumerate(-(-side // stride) for side in self._grid)
        )
        inside = ((rows >= 0) & (rows < own[:, :1]))[:, :, None] & ((columns >= 0) & (columns < own[:, 1:]))[
            :, None
        ]
        index = rows[:, :, None] * (images.pixels.shape[3] // stride) + columns[:, None]  # (B, h, w)
        index = index * inside + count * torch.arange(batch, device=own.device)[:, None, None]
        on_grid = cells.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, channels)
        self._taps.found.append(self._measure(self._number, on_grid, inside[..., None].float()))
        return output


def tap_norms(
    backbone: nn.Module, settings: ActivationSettings, grid: tuple[int, int], measure: Measure
) -> tuple[Taps, int]:
    """Rewires `backbone` in place. Returns the taps, and how many layers report to them."""
    in_blocks = {child for block in Part.BLOCKS.within(backbone) for child in block.children()}
    norms = [norm for norm in Part.NORMS.within(backbone) if norm in in_blocks]
    norms, taps = norms[len(norms) // 2 :] if settings.layers == "later" else norms, Taps()
    # A ViT's class and register tokens lie nowhere in the image.
    prefix = max(getattr(module, "num_prefix_tokens", 0) for module in backbone.modules())
    wrap(backbone, norms, lambda norm: _TappedNorm(norm, norms.index(norm), taps, grid, measure, prefix))
    return taps, len(norms)


@torch.no_grad()
def collect_activations(
    detector: Detector,
    sample: Dataset,
    settings: ActivationSettings,
    runtime: Runtime,
    *,
    short_side: int | None = None,
    long_side: int | None = None,
    batch_size: int = 4,
    advance: Advance = no_progress,
) -> ActivationStatistics:
    """Over all of `sample`, so the batch size does not matter. Use the size of the run that will adapt."""
    keep_freed_memory()
    sample, sides = index_dataset(sample), detector.sides(short_side, long_side)
    sizes = [sides.of(*sample.size(row)) for row in range(len(sample))]
    height, width = np.median(sizes, 0).astype(int).tolist()
    totals: dict[int, list[Tensor]] = {}  # images, mean, and squared distances from it, by Welford's method

    def add(layer: int, values: Tensor, inside: Tensor) -> None:
        if layer not in totals:
            totals[layer] = [
                torch.zeros_like(each[0], dtype=torch.float32) for each in (inside, values, values)
            ]
        count, mean, squares = totals[layer]
        for image, there in zip(values, inside, strict=True):
            count += there
            offset = (image - mean).mul_(there)
            mean.addcdiv_(offset, count.clamp(min=1))
            squares.addcmul_(offset, image - mean)

    frozen = frozen_copy(detector, runtime, backbone_as_trained=True)
    taps, _ = tap_norms(frozen.backbone, settings, (height, width), add)
    for batch in read_batches(Segment("source", sample), batch_size, *sides):
        images = batch.images.to(runtime.device)
        with taps.listening(images), runtime.autocast():
            frozen.run_backbone(images)
        advance(len(batch.rows))
    if not all(squares.isfinite().all() for _, _, squares in totals.values()):
        raise InputError(f"{sample.name}: the detector's features on these images are not finite")
    moments = [
        torch.where(count > 1, torch.stack([mean, squares / (count - 1)]), torch.nan).cpu()
        for count, mean, squares in totals.values()
    ]
    return ActivationStatistics((height, width), moments)


ACTIVATIONS = StatisticsKind(ActivationSettings, collect_activations, ActivationStatistics.from_bytes)
