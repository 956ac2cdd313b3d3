"""What `equalise` knows of the source: each image's appearance, and channel moments. It needs no labels."""

from dataclasses import dataclass
from functools import partial

import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from ctaod_core.adaptation.channels import Channels
from ctaod_core.adaptation.spectra import spectra_of
from ctaod_core.adaptation.statistics import MIN_SOURCE_IMAGES, SampleSettings, StatisticsKind
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.records import Images
from ctaod_core.data.streams import Segment, read_batches
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.precision import frozen_copy
from ctaod_core.detectors.unpadded import unpadded
from ctaod_core.errors import InputError
from ctaod_core.progress import Advance, no_progress
from ctaod_core.runtime import Runtime, keep_freed_memory


class AppearanceSettings(SampleSettings):
    source_images: int = Field(500, ge=MIN_SOURCE_IMAGES)
    depth: float = Field(0.5, ge=0, le=1)  # this share of the backbone's batch norms, from the last one back


@dataclass(frozen=True)
class SourceAppearance:
    appearances: Tensor  # (N, APPEARANCE)
    moments: Tensor  # (2, C)

    def to_bytes(self) -> bytes:
        return safetensors.torch.save(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "SourceAppearance":
        return cls(**safetensors.torch.load(data))


@torch.no_grad()
def collect_appearance(
    detector: Detector,
    sample: Dataset,
    settings: AppearanceSettings,
    runtime: Runtime,
    *,
    short_side: int | None = None,
    long_side: int | None = None,
    batch_size: int = 4,
    advance: Advance = no_progress,
) -> SourceAppearance:
    """Use the size of the run that will adapt."""
    keep_freed_memory()
    frozen = frozen_copy(detector, runtime)
    channels = Channels(frozen.backbone, settings.depth, runtime.device)

    def through_backbone(images: Images) -> tuple[()]:
        with runtime.autocast():
            frozen.run_backbone(images)
        return ()

    appearances, total = [], torch.zeros(2, channels.count, dtype=torch.float64, device=runtime.device)
    for batch in read_batches(Segment("source", sample), batch_size, *detector.sides(short_side, long_side)):
        images = batch.images.to(runtime.device)
        appearances += [spectrum.appearance for spectrum in spectra_of(images)]
        if channels.count:
            total += unpadded(partial(channels.measured, through_backbone), runtime, images)[1].sum(0)
        advance(len(batch.rows))
    if not total.isfinite().all():
        raise InputError(f"{sample.name}: the detector's features on these images are not finite")
    return SourceAppearance(torch.stack(appearances).cpu(), (total / len(sample)).float().cpu())


SOURCE_APPEARANCE = StatisticsKind(AppearanceSettings, collect_appearance, SourceAppearance.from_bytes)
