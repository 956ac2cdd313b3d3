"""A paired bootstrap over images for the difference in mAP between two sets of predictions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaod_core.data.dataset import Dataset
from ctaod_core.hashing import derive_seed
from ctaod_core.metrics.coco import match
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.metrics.voc import weighted_ap50

_RECALLS = np.linspace(0, 1, 101)


class Gain(NamedTuple):
    mean: float
    low: float  # of the 95% interval
    high: float


def bootstrap_scores(
    dataset: Dataset, predictions: Predictions, metric: str = "coco", draws: int = 300
) -> NDArray[np.float64]:
    """The mAP of the data as it is, and then of each draw of its images.

    The draws follow from the image ids. That pairs two methods, and the corruptions of one dataset.
    """
    random = np.random.default_rng(derive_seed(dataset.table["id"].to_pylist()))
    resampled = random.multinomial(len(dataset), np.full(len(dataset), 1 / len(dataset)), draws)
    copies = np.vstack([np.ones(len(dataset)), resampled]).astype(np.float32)
    if metric != "voc":
        return weighted_map(dataset, predictions, copies)
    scores = weighted_ap50(dataset, predictions, copies)
    return np.nansum(scores, 1) / np.maximum(np.isfinite(scores).sum(1), 1)


def gain_of(differences: NDArray[np.float64]) -> Gain:
    """From one method's `bootstrap_scores` less another's."""
    low, high = np.percentile(differences[1:], [2.5, 97.5])
    return Gain(float(differences[0]), float(low), float(high))


def paired_gain_of(ours: Sequence[NDArray[np.float64]], theirs: Sequence[NDArray[np.float64]]) -> Gain:
    """The mean over pairs of runs, each pair on the same images."""
    return gain_of(np.mean(ours, 0) - np.mean(theirs, 0))


def weighted_map(
    dataset: Dataset, predictions: Predictions, copies: NDArray[np.float32]
) -> NDArray[np.float64]:
    """(draws,) mAP when image i occurs `copies[draw, i]` times. Boxes are matched only once."""
    by_class = defaultdict(list)
    for entry in match(dataset, predictions).eval_imgs:
        if entry is not None:
            by_class[entry["category_id"]].append(entry)
    total, classes = np.zeros(len(copies)), np.zeros(len(copies))
    for entries in by_class.values():
        rows = np.array([entry["image_id"] - 1 for entry in entries])
        objects = copies[:, rows] @ np.array(
            [len(entry["gtIgnore"]) - sum(entry["gtIgnore"]) for entry in entries]
        )
        if objects.any():
            total += _average_precision(entries, copies[:, rows], objects)
            classes += objects > 0
    return total / np.maximum(classes, 1)


def _average_precision(
    entries: list[dict[str, Any]], copies: NDArray[np.float32], objects: NDArray[np.float64]
) -> NDArray[np.float64]:
    """(draws,) for one class, over the ten IoU thresholds."""
    order = np.argsort(-np.concatenate([entry["dtScores"] for entry in entries]), kind="stable")
    owner = np.repeat(np.arange(len(entries)), [len(entry["dtScores"]) for entry in entries])[order]
    matched, ignored = (
        np.hstack([np.array(entry[key], bool) for entry in entries])[:, order]
        for key in ("dtMatches", "dtIgnore")
    )

    def running_count(ranks: NDArray[np.int64]) -> NDArray[np.float32]:
        return np.pad(copies[:, owner[ranks]], ((0, 0), (1, 0))).cumsum(1)

    detections = running_count(np.arange(len(owner)))
    precisions = np.zeros(len(copies))
    for own_matched, own_ignored in zip(matched, ignored, strict=True):
        # Interpolated precision peaks at true positives, so only those ranks are needed.
        hits, skipped = np.flatnonzero(own_matched & ~own_ignored), np.flatnonzero(own_ignored)
        found = running_count(hits)[:, 1:].astype(np.float64)
        counted = detections[:, hits + 1] - running_count(skipped)[:, np.searchsorted(skipped, hits)]
        precision = found / np.maximum(counted, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        # Each hit answers for the recall levels that it is the first to reach.
        reached = np.searchsorted(_RECALLS, found / np.maximum(objects, 1)[:, None], side="right")
        precisions += (envelope * np.diff(reached, prepend=0)).sum(1)
    return precisions / (len(matched) * len(_RECALLS))
