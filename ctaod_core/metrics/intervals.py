"""How far a mean over a few training seeds can be trusted."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # half of Student's 95% interval; None for a single seed


def over_seeds(values: Sequence[float]) -> Estimate:
    """For a paired difference, give each seed's difference."""
    count = len(values)
    margin = float(stdtrit(count - 1, 0.975)) * stdev(values) / count**0.5 if count > 1 else None
    return Estimate(fmean(values), margin)
