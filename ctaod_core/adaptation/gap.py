"""The in-domain gap: how large the image loss is when nothing has shifted (Equation 5)."""

import math
from typing import Literal

import torch
from torch import Tensor

from ctaod_core.adaptation.alignment import AlignmentSettings
from ctaod_core.adaptation.gaussians import Gaussians, regularised
from ctaod_core.errors import InputError

GapEstimator = Literal["calibrated", "halves", "first-20"]

_QUANTILE = 0.99
_FOLDS = 5
_SIMULATIONS = 2000
_EXACT_IMAGES = 256
_FIRST_IMAGES = 20


def in_domain_gap(
    image_features: list[Tensor], estimator: GapEstimator, settings: AlignmentSettings, batch_size: int
) -> float:
    """`image_features` are the source's, (N, C) per feature map."""
    if estimator == "calibrated":
        gap = _calibrated(image_features, settings, batch_size)
    elif estimator == "halves":
        gap = sum(_between_halves(features, settings) for features in image_features)
    elif len(image_features[0]) <= _FIRST_IMAGES:
        raise InputError(f"gap=first-20 needs more than {_FIRST_IMAGES} source images")
    else:
        # With the image loss's own covariance: the released code leaves out the ridge here.
        gap = sum(
            float(Gaussians.fit(features, settings).divergence(features[:_FIRST_IMAGES].mean(0)))
            for features in image_features
        )
    if not 0 < gap < math.inf:
        raise InputError("the source images give no in-domain gap; are they all the same image?")
    return gap


def _between_halves(features: Tensor, settings: AlignmentSettings) -> float:
    first, second = (
        torch.distributions.MultivariateNormal(half.mean(0), spread if spread.ndim == 2 else spread.diag())
        for half in (features[0::2].double(), features[1::2].double())
        for spread in [regularised(half.T.cov(), settings)]
    )
    return float(torch.distributions.kl_divergence(first, second))


def _calibrated(image_features: list[Tensor], settings: AlignmentSettings, batch_size: int) -> float:
    """The 99th percentile of the image loss on unseen source images, at this batch size and EMA rate.

    A running mean is a weighted sum of images, so its distribution is simulated by drawing the weights.
    """
    residuals = torch.cat([_held_out_residuals(features, settings) for features in image_features], 1)
    count = len(residuals)
    rate = float(settings.ema_step(torch.tensor(float(batch_size))))
    generator = torch.Generator().manual_seed(0)

    # The latest images weigh most and are drawn one by one, which keeps heavy tails at fast rates.
    batches = math.ceil(_EXACT_IMAGES / batch_size)
    latest = (rate * (1 - rate) ** torch.arange(batches) / batch_size).repeat_interleave(batch_size)
    drawn = torch.randint(count, (_SIMULATIONS, len(latest)), generator=generator)
    weights = torch.zeros(_SIMULATIONS, count).scatter_add_(1, drawn, latest.expand_as(drawn))
    # The older ones are many, so their sum is Gaussian. So is the error of the source mean itself, which
    # is the larger part when the running mean spans more images than the source sample has.
    older = (1 - rate) ** (2 * batches) * rate / ((2 - rate) * batch_size)
    weights += math.sqrt((older + 1 / count) / count) * torch.randn(_SIMULATIONS, count, generator=generator)
    return float((0.5 * (weights @ residuals).square().sum(1)).quantile(_QUANTILE))


def _held_out_residuals(features: Tensor, settings: AlignmentSettings) -> Tensor:
    """Each image whitened by a Gaussian fitted without it. Its own Gaussian would find it too typical."""
    fold = torch.arange(len(features)) % _FOLDS
    return torch.cat(
        [
            Gaussians.fit(features[fold != held], settings).whiten(features[fold == held])
            for held in range(_FOLDS)
        ]
    )
