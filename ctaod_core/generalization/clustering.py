"""K-means on the device. Shapes: G independent groups, n points, F features, K clusters."""

import torch
from torch import Tensor

_TINY = 1e-6


def standardised(values: Tensor, members: Tensor) -> Tensor:
    """(G, n, F) with mean 0 and variance 1 in each cluster. `members` (G, n, K) is one-hot, or 0."""
    shares = members.mT / members.sum(1)[..., None].clamp(min=1)
    centred = (values - members @ (shares @ values)) * members.sum(-1, keepdim=True)
    return centred * (members @ (shares @ centred.square()) + _TINY).rsqrt()


def balanced(values: Tensor, valid: Tensor) -> Tensor:
    """(G, n, F) with a total variance of 1, so that a wide block of features counts no more than a narrow."""
    shares = (valid / valid.sum(1, keepdim=True).clamp(min=1))[..., None]
    centred = values - (values * shares).sum(1, keepdim=True)
    return centred * ((centred.square() * shares).sum((1, 2), keepdim=True) + _TINY).rsqrt()


def k_means(points: Tensor, valid: Tensor, noise: Tensor, clusters: int, iterations: int) -> Tensor:
    """(G, n, K) one-hot members, by Lloyd's algorithm from the valid points with the highest `noise`.

    A point that is not valid is in no cluster. A cluster that loses all its points keeps its centre.
    """
    drawn, starts = torch.where(valid, noise, -1).topk(min(clusters, points.shape[1]))
    centres = points.take_along_dim(starts[..., None], 1)
    unused = torch.where(drawn < 0, torch.inf, 0)[:, None]  # there are fewer points than clusters
    numbers = torch.arange(centres.shape[1], device=points.device)

    def assigned(centres: Tensor) -> Tensor:
        nearest = (centres.square().sum(-1)[:, None] - 2 * points @ centres.mT + unused).argmin(-1)
        return ((nearest[..., None] == numbers) & valid[..., None]).to(points.dtype)

    for _ in range(iterations):
        members = assigned(centres)
        sizes = members.sum(1)[..., None]
        centres = torch.where(sizes > 0, members.mT @ points / sizes.clamp(min=1), centres)
    return assigned(centres)
