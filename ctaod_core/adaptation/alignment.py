"""How to update: pull running means of test features towards the source's (Equations 1 to 4)."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from ctaod_core.adaptation.gaussians import CovarianceSettings, Gaussians
from ctaod_core.adaptation.statistics import SourceStatistics
from ctaod_core.data.records import Regions
from ctaod_core.errors import InputError

_CONFIDENCE = 0.5
_BASE_CLASS_WEIGHT = 0.01
_MAX_CLASS_WEIGHT = 10


class AlignmentSettings(CovarianceSettings):
    ema_rate: float = Field(0.01, gt=0, le=1)
    ema_per: Literal["batch", "sample"] = "batch"
    object_loss: bool = True
    region_filter: Literal["background", "foreground"] = "background"
    class_weight: Literal["log", "squared", "none"] = "log"
    # The covariance pooled over classes counts as this many samples of each class.
    covariance_prior: float = Field(32, ge=0)
    max_term: float | None = Field(None, gt=0)  # a term this large is dropped and moves no running mean

    def ema_step(self, samples: Tensor) -> Tensor:
        """How far a running mean moves towards the mean of this many samples: never past it."""
        return (self.ema_rate * (samples if self.ema_per == "sample" else samples.clamp(max=1))).clamp(max=1)


class Observation(NamedTuple):
    """What the running means would be after a batch. Gradients reach that batch's features only."""

    image_means: list[Tensor]  # (C,) per feature map
    image_terms: Tensor  # (maps,)
    class_means: Tensor  # (K, D)
    class_counts: Tensor  # (K,) regions of this batch


class _RunningMean(nn.Module):
    value: Tensor

    def __init__(self, source: Gaussians) -> None:
        super().__init__()
        self.source = source
        self.register_buffer("value", source.mean.clone())

    def accept(self, mean: Tensor, usable: Tensor) -> None:
        self.value.copy_(torch.where(usable[..., None], mean.detach(), self.value))


class FeatureAlignment(nn.Module):
    """Call it outside autocast: statistics stay in fp32."""

    regions_seen: Tensor
    has_source: Tensor

    def __init__(self, statistics: SourceStatistics, settings: AlignmentSettings) -> None:
        super().__init__()
        self._settings = settings
        self._limit = settings.max_term or torch.inf  # NaN and infinity are never below it
        self._levels = [
            _RunningMean(Gaussians.fit(features, settings)) for features in statistics.image_features
        ]
        self.levels = nn.ModuleList(self._levels)
        has_source, covariances = _class_covariances(statistics, settings.covariance_prior)
        if settings.object_loss and not has_source.any():
            raise InputError(
                "the source images give too few objects for the object loss; set object_loss=false"
            )
        self.classes = _RunningMean(Gaussians(statistics.class_means, covariances, settings))
        self.register_buffer("has_source", has_source, persistent=False)
        self.register_buffer("regions_seen", torch.zeros_like(statistics.class_counts))

    def observe(self, pooled: Sequence[Tensor], regions: Regions) -> Observation:
        """From each feature map's means (B, C). Changes nothing."""
        step = self._settings.ema_step(regions.probabilities.new_ones(len(regions.valid)).sum())
        means = [level.value.lerp(own.mean(0), step) for level, own in zip(self._levels, pooled, strict=True)]
        terms = [level.source.divergence(mean) for level, mean in zip(self._levels, means, strict=True)]
        members = self._members(regions)
        counts = members.sum(0)
        batch_means = members.T @ regions.features.flatten(0, 1).float() / counts.clamp(min=1)[:, None]
        class_means = self.classes.value.lerp(batch_means, self._settings.ema_step(counts)[:, None])
        return Observation(means, torch.stack(terms), class_means, counts.long())

    def image_loss(self, observation: Observation) -> Tensor:
        return self._sum(observation.image_terms)

    def object_terms(self, observation: Observation) -> Tensor:
        """(K,) weighted divergences, zero for the classes that this batch lacks."""
        seen = (self.regions_seen + observation.class_counts).clamp(min=1)
        weights = (seen.max() / seen).log() + _BASE_CLASS_WEIGHT
        if self._settings.class_weight == "squared":
            weights = weights.clamp(max=_MAX_CLASS_WEIGHT).square()
        elif self._settings.class_weight == "none":
            weights = torch.ones_like(weights)
        present = (observation.class_counts > 0) & self.has_source
        return weights * present * self.classes.source.divergence(observation.class_means)

    def object_loss(self, object_terms: Tensor) -> Tensor:
        return self._sum(object_terms)

    @torch.no_grad()
    def commit(self, observation: Observation, object_terms: Tensor | None = None) -> None:
        """Advance the running means. Call it after the backward pass, which reads their old values."""
        for level, mean, term in zip(
            self._levels, observation.image_means, observation.image_terms, strict=True
        ):
            level.accept(mean, term < self._limit)
        usable = observation.class_means.isfinite().all(-1)
        if self._settings.max_term is not None:
            usable &= (self.object_terms(observation) if object_terms is None else object_terms) < self._limit
        self.classes.accept(observation.class_means, usable)
        self.regions_seen += observation.class_counts

    def _sum(self, terms: Tensor) -> Tensor:
        return torch.where(terms < self._limit, terms, 0).sum()

    def _members(self, regions: Regions) -> Tensor:
        """(B * R, K): 1 where a region counts for a class."""
        probabilities = regions.probabilities.flatten(0, 1)
        best, label = probabilities[:, :-1].max(-1)
        if self._settings.region_filter == "background":
            confident = probabilities[:, -1] < _CONFIDENCE
        else:
            confident = best >= _CONFIDENCE
        classes = torch.arange(probabilities.shape[1] - 1, device=label.device)
        return ((label[:, None] == classes) & (confident & regions.valid.flatten())[:, None]).float()


def _class_covariances(statistics: SourceStatistics, prior: float) -> tuple[Tensor, Tensor]:
    """Which classes can be aligned (K,), and their covariances (K, D, D)."""
    freedom = (statistics.class_counts - 1).clamp(min=0).float()
    covariances = statistics.class_covariances
    pooled = torch.tensordot(freedom / freedom.sum().clamp(min=1), covariances, dims=1)
    own_share = freedom / (freedom + prior).clamp(min=1e-6)
    covariances = torch.lerp(pooled, covariances, own_share[:, None, None])
    has_spread = covariances.diagonal(dim1=1, dim2=2).amax(-1) > 0
    return (statistics.class_counts >= (1 if prior else 2)) & has_spread, covariances
