"""Sample weights that make features independent within each cluster (Equations 2 to 7 of RAPT's paper).

Shapes: G independent groups, n samples, K clusters, C channels, D Fourier features of each channel.
"""

import math
from typing import Literal, NamedTuple

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from ctaod_core import seeded
from ctaod_core.generalization.clustering import standardised
from ctaod_core.generalization.objective import Signals
from ctaod_core.settings import Settings

_ADAM_DECAYS = (0.9, 0.999)
_FREQUENCIES, _PHASES = seeded.salt("frequencies"), seeded.salt("phases")


class DecorrelationSettings(Settings):
    fourier_features: int = Field(5, ge=1, le=16)
    inner_steps: int = Field(20, ge=0, le=1000)
    inner_lr: PositiveFloat = 0.05  # of Adam, on the weights' logarithms
    max_ratio: float = Field(20, ge=1, le=1e6)  # of the largest weight in a cluster to the smallest
    covariance: Literal["weighted", "printed"] = "weighted"


class Weights(NamedTuple):
    values: Tensor  # (G, n): each cluster's sum is its size; 0 outside all clusters
    loss_before: Tensor  # (G,)
    loss_after: Tensor


def fourier_features(values: Tensor, seeds: Tensor, count: int) -> Tensor:
    """(G, n, C) to (G, n, D, C). A group's channels share their D functions."""
    frequencies = seeded.normal(seeds + _FREQUENCIES, count)[:, None, :, None]
    phases = 2 * math.pi * seeded.uniform(seeds + _PHASES, count)[:, None, :, None]
    return 2**0.5 * (frequencies * values[:, :, None] + phases).cos()


class DecorrelationLoss:
    """The squared cross-covariances of all channel pairs, without ever forming them.

    A cluster of size s with weights w has the mean m = Σ w x / s, and the covariance
    s / (s - 1) · (Σ a x xᵀ - m mᵀ), where a = w / s in the weighted form and w² / s as Equation 4 is printed.
    Its squared norm needs only inner products of the samples, which do not depend on the weights.
    """

    def __init__(self, features: Tensor, members: Tensor, covariance: str) -> None:
        self._features, self._members, self._printed = features, members, covariance == "printed"
        self._flat = flat = features.flatten(2)
        count = features.shape[2]
        first, second = torch.triu_indices(count, count, device=features.device)
        pairs = features[:, :, first] * features[:, :, second] * (1 + (first != second)).sqrt()[:, None]
        # A channel's covariance with itself is left out: that is what its own pairs contribute.
        own = pairs.flatten(2) @ pairs.flatten(2).mT
        self._kernel = ((flat @ flat.mT).square() - own) * (members @ members.mT)  # (G, n, n)
        sizes = members.sum(1)
        self._scales = (sizes > 1) * (sizes / (sizes - 1).clamp(min=1)).square()  # (G, K)
        self.sizes = self.of_own_cluster(sizes).clamp(min=1)  # (G, n)

    def of_own_cluster(self, per_cluster: Tensor) -> Tensor:
        """(G, K) to (G, n)."""
        return (self._members * per_cluster[:, None]).sum(-1)

    def cluster_sums(self, per_sample: Tensor) -> Tensor:
        """(G, n) to (G, K)."""
        return (self._members * per_sample[..., None]).sum(1)

    def weights_of(self, logits: Tensor) -> Tensor:
        """Equation 3. Equal logits give weights of exactly 1."""
        raised = logits.exp() * self._members.sum(-1)
        return raised * (self.sizes / self.of_own_cluster(self.cluster_sums(raised)).clamp(min=1e-12))

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The loss (G,), and its gradient (G, n) by the logits."""
        features, members, shape = self._features, self._members, self._features.shape[2:]
        weights = self.weights_of(logits)
        shares = weights / self.sizes
        amounts = shares * weights if self._printed else shares
        means = (members.mT * shares[:, None]) @ self._flat  # (G, K, D * C)
        along = (features * (members @ means).unflatten(2, shape)).sum(2)  # (G, n, C): x_c · m_c
        others = along.sum(-1, keepdim=True) - along  # the same, summed over the other channels
        with_means = (along * others).sum(-1)
        with_samples = (self._kernel @ amounts[..., None])[..., 0]
        means = means.unflatten(2, shape)
        norms = means.square().sum(2)  # (G, K, C)
        other_norms = norms.sum(-1, keepdim=True) - norms
        squares = self.cluster_sums(amounts * (with_samples - 2 * with_means)) + (norms * other_norms).sum(-1)

        pull = members.mT @ (features * (amounts[..., None] * others)[:, :, None]).flatten(2)
        by_means = 2 * ((other_norms[:, :, None] * means).flatten(2) - pull)
        by_shares = (self._flat @ by_means.mT * members).sum(-1)
        by_shares = by_shares + (with_samples - with_means) * (2 * weights if self._printed else 1)
        by_shares = by_shares * self.of_own_cluster(self._scales)
        gradient = shares * (by_shares - self.of_own_cluster(self.cluster_sums(shares * by_shares)))
        return (self._scales * squares).sum(-1) / 2, gradient


@torch.no_grad()
def learn_weights(values: Tensor, members: Tensor, seeds: Tensor, settings: DecorrelationSettings) -> Weights:
    """From fp32 features (G, n, C), one-hot `members` (G, n, K) and a seed for each group.

    The channels are standardised and the optimizer is Adam, so that neither the features' scale nor the
    loss's decides how far the weights move.
    """
    features = fourier_features(standardised(values, members), seeds, settings.fourier_features)
    loss = DecorrelationLoss(features, members, settings.covariance)
    logits = mean = square = torch.zeros_like(loss.sizes)
    bound = math.log(settings.max_ratio) / 2
    # Two samples cannot be decorrelated, and Adam would blow their gradient's rounding error up.
    movable = loss.sizes > 2
    before, gradient = loss(logits)
    after = before
    for step in range(1, settings.inner_steps + 1):
        mean = mean.lerp(gradient * movable, 1 - _ADAM_DECAYS[0])
        square = square.lerp(gradient.square(), 1 - _ADAM_DECAYS[1])
        rate = settings.inner_lr * math.sqrt(1 - _ADAM_DECAYS[1] ** step) / (1 - _ADAM_DECAYS[0] ** step)
        logits = (logits - rate * mean / (square.sqrt() + 1e-9)).clamp(-bound, bound)
        after, gradient = loss(logits)
    return Weights(loss.weights_of(logits), before, after)


def weight_signals(weights: Tensor, valid: Tensor, learnt: Weights) -> Signals:
    """Evidence that reweighting is active. The weights' mean is 1."""
    count = valid.sum().clamp(min=1)
    variance = ((weights - 1).square() * valid).sum() / count
    return {
        "weight_spread": variance.sqrt(),
        "effective_sample_size": valid.sum() / (1 + variance),
        "effective_sample_share": 1 / (1 + variance),
        "decorrelation_before": learnt.loss_before.mean(),
        "decorrelation_after": learnt.loss_after.mean(),
    }
