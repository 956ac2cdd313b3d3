"""What adaptation knows of the source domain: a summary of features, and no images (section 3.3)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from ctaod_core.data.batching import pad_targets
from ctaod_core.data.containers import is_video
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.records import DetectorOutput, Images, Targets
from ctaod_core.data.streams import Batch, Segment, read_batches
from ctaod_core.detectors import boxes
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.precision import frozen_copy
from ctaod_core.detectors.sampling import assign
from ctaod_core.detectors.unpadded import unpadded
from ctaod_core.errors import InputError
from ctaod_core.progress import Advance, no_progress
from ctaod_core.runtime import Runtime, keep_freed_memory
from ctaod_core.settings import Settings

MIN_SOURCE_IMAGES = 10
_MAX_PROPOSALS_PER_CLASS = 100  # of one batch


class SampleSettings(Settings):
    source_images: int = Field(2000, ge=MIN_SOURCE_IMAGES)
    source_order: Literal["random", "first"] = "random"


class StatisticsKind(NamedTuple):
    """What a method needs to know of the source. The result of `collect` has `to_bytes`."""

    settings_type: type[SampleSettings]  # those of the method's settings that decide the result
    collect: Callable[..., Any]
    from_bytes: Callable[[bytes], Any]
    needs_labels: bool = False


class SourceSettings(SampleSettings):
    source_objects: Literal["ground-truth", "proposals"] = "ground-truth"


@dataclass(frozen=True)
class SourceStatistics:
    # Each image's pooled features, (N, C) per feature map. The in-domain gap is calibrated on them.
    image_features: list[Tensor]
    class_counts: Tensor  # (K,)
    class_means: Tensor  # (K, D)
    class_covariances: Tensor  # (K, D, D), unbiased; zero under two samples

    def to_bytes(self) -> bytes:
        tensors = {f"image_features.{level}": features for level, features in enumerate(self.image_features)}
        tensors |= {
            name: getattr(self, name) for name in ("class_counts", "class_means", "class_covariances")
        }
        return safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, data: bytes) -> "SourceStatistics":
        tensors = safetensors.torch.load(data)
        levels = sum(name.startswith("image_features.") for name in tensors)
        return cls([tensors.pop(f"image_features.{level}") for level in range(levels)], **tensors)


def source_sample(source: Dataset, settings: SampleSettings) -> Dataset:
    """The images that statistics are taken from: the same ones in every run."""
    if len(source) < MIN_SOURCE_IMAGES:
        raise InputError(
            f"{source.name}: source statistics need {MIN_SOURCE_IMAGES} images, not {len(source)}"
        )
    order = np.random.default_rng(0).permutation(len(source))
    rows = (order if settings.source_order == "random" else np.sort(order))[: settings.source_images]
    # Each step back in a video would decode it from its start.
    return source.take(np.sort(rows) if is_video(source.value("path", 0)) else rows)


@torch.no_grad()
def collect_statistics(
    detector: Detector,
    sample: Dataset,
    settings: SourceSettings,
    runtime: Runtime,
    *,
    short_side: int | None = None,
    long_side: int | None = None,
    batch_size: int = 4,
    advance: Advance = no_progress,
) -> SourceStatistics:
    """`sample` has the detector's classes. Use the size and batch size of the run that will adapt."""
    if sample.classes != detector.classes:
        raise InputError(f"{sample.name}: its classes are not the detector's; relabel it first")
    keep_freed_memory()
    frozen = frozen_copy(detector, runtime)

    def look(images: Images, targets: Targets) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
        with runtime.autocast():
            output = frozen(images)
            labelled = _labelled_features(frozen, images, output, targets, settings)
        return [feature_map.pooled() for feature_map in output.feature_maps], *labelled

    pooled, moments = [], None
    generator = torch.Generator().manual_seed(0)
    for batch in read_batches(Segment("source", sample), batch_size, *detector.sides(short_side, long_side)):
        images, targets = batch.images.to(runtime.device), _targets(sample, batch).to(runtime.device)
        means, features, labels, usable = unpadded(look, runtime, images, targets)
        features, labels = features[usable], labels[usable]
        pooled.append(means)
        moments = moments or _ClassMoments(len(detector.classes), features)
        for label in labels.unique().tolist():
            own = features[labels == label]
            if settings.source_objects == "proposals":
                own = own[torch.randperm(len(own), generator=generator)[:_MAX_PROPOSALS_PER_CLASS]]
            moments.add(label, own)
        advance(len(batch.rows))
    assert moments is not None
    image_features = [torch.cat(level).cpu() for level in zip(*pooled, strict=True)]
    if not all(features.isfinite().all() for features in image_features):
        raise InputError(f"{sample.name}: the detector's features on these images are not finite")
    return SourceStatistics(image_features, *moments.finish())


FEATURES = StatisticsKind(SourceSettings, collect_statistics, SourceStatistics.from_bytes, needs_labels=True)


def _targets(dataset: Dataset, batch: Batch) -> Targets:
    objects = [dataset.objects_of(row) for row in batch.rows]
    resized = [
        own._replace(xyxy=own.xyxy * scale, visible=own.visible * scale)
        for own, scale in zip(objects, batch.scales, strict=True)
    ]
    return pad_targets(resized, batch.rows)


def _labelled_features(
    detector: Detector, images: Images, output: DetectorOutput, targets: Targets, settings: SourceSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """Features (B, N, D), their labels, and which of them count."""
    if settings.source_objects == "ground-truth":
        features, usable = detector.object_features(images, output, targets)
        return features, targets.labels, usable
    regions = output.regions
    target, usable, _ = assign(regions.xyxy, regions.valid, targets, low=0.5, high=0.5)
    return regions.features, boxes.pick(targets.labels, target), usable


class _ClassMoments:
    """Running sums in fp64, so that memory does not grow with the number of objects."""

    def __init__(self, classes: int, like: Tensor) -> None:
        size = like.shape[-1]
        self._counts = like.new_zeros(classes, dtype=torch.float64)
        self._sums = self._counts.new_zeros(classes, size)
        self._products = self._counts.new_zeros(classes, size, size)

    def add(self, label: int, features: Tensor) -> None:
        features = features.double()
        self._counts[label] += len(features)
        self._sums[label] += features.sum(0)
        self._products[label].addmm_(features.T, features)

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        means = self._sums / self._counts.clamp(min=1)[:, None]
        scatter = self._products.baddbmm_(self._sums[:, :, None], means[:, None], alpha=-1)
        covariances = scatter.div_((self._counts - 1).clamp(min=1)[:, None, None])
        return self._counts.long().cpu(), means.float().cpu(), covariances.float().cpu()
