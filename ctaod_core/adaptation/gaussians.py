"""Gaussians that share their covariance between source and test, factorised once."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from ctaod_core.settings import Settings

_SMALLEST_VARIANCE = 1e-12


class CovarianceSettings(Settings):
    covariance: Literal["full", "diagonal"] = "full"
    ridge: float = Field(1 / 30, ge=1e-5)  # times the largest variance, added to the diagonal


def regularised(covariance: Tensor, settings: CovarianceSettings) -> Tensor:
    """(..., D, D) for a full covariance, (..., D) for a diagonal one."""
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    ridge = (settings.ridge * variances.amax(-1, keepdim=True)).clamp(min=_SMALLEST_VARIANCE)
    if settings.covariance == "diagonal":
        return variances + ridge
    return covariance.diagonal_scatter(variances + ridge, dim1=-2, dim2=-1)


class Gaussians(nn.Module):
    """One Gaussian with mean (D,), or a stack of them with means (K, D)."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, mean: Tensor, covariance: Tensor, settings: CovarianceSettings) -> None:
        super().__init__()
        self._diagonal = settings.covariance == "diagonal"
        spread = regularised(covariance, settings)
        if self._diagonal:
            whitening = spread.rsqrt()
        else:
            whitening = spread
            identity = torch.eye(mean.shape[-1], dtype=torch.float64)
            for matrix in whitening.view(-1, *identity.shape):  # one at a time, to bound the fp64 memory
                factor = torch.linalg.cholesky(matrix.double())
                matrix.copy_(torch.linalg.solve_triangular(factor, identity, upper=False).T)
        # They follow from the source statistics, so they are no part of a method's state.
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("whitening", whitening, persistent=False)

    @classmethod
    def fit(cls, samples: Tensor, settings: CovarianceSettings) -> "Gaussians":
        return cls(samples.mean(0), samples.T.cov().contiguous(), settings)

    def whiten(self, points: Tensor) -> Tensor:
        offset = points - self.mean
        return (
            offset * self.whitening if self._diagonal else (offset[..., None, :] @ self.whitening)[..., 0, :]
        )

    def divergence(self, other_mean: Tensor) -> Tensor:
        """The KL divergence to a Gaussian with this covariance and another mean, the same both ways."""
        return 0.5 * self.whiten(other_mean).square().sum(-1)
