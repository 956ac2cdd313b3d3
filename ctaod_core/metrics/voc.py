"""Pascal VOC's AP at IoU 0.5, over all recall points as since 2010."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaod_core.data.dataset import ANY_CLASS, Dataset, Objects
from ctaod_core.metrics.overlap import overlaps
from ctaod_core.metrics.predictions import Predictions


def voc_summary(dataset: Dataset, predictions: Predictions) -> dict[str, Any]:
    """`AP50`, and under `classes` each class's. None where there are no objects."""
    scores = weighted_ap50(dataset, predictions, np.ones((1, len(dataset))))[0]
    own = {
        name: None if np.isnan(score) else float(score)
        for name, score in zip(dataset.classes, scores, strict=True)
    }
    return {
        "AP50": None if np.isnan(scores).all() else float(np.nanmean(scores)),
        "classes": {name: {"AP50": score} for name, score in own.items()},
    }


def voc_scores(dataset: Dataset, predictions: Predictions) -> dict[str, float]:
    """With the keys of `coco_scores`. `mAP` is the mean AP50, as papers on KITTI report it."""
    summary = voc_summary(dataset, predictions)
    classes = {
        f"AP50/{name}": own["AP50"] for name, own in summary["classes"].items() if own["AP50"] is not None
    }
    return {"mAP": summary["AP50"], "AP50": summary["AP50"], **classes} if classes else {}


def weighted_ap50(dataset: Dataset, predictions: Predictions, copies: NDArray[Any]) -> NDArray[np.float64]:
    """(draws, classes) when image i occurs `copies[draw, i]` times; NaN where a class has no objects."""
    ranked, scores = predictions.best_first(), np.full((len(copies), len(dataset.classes)), np.nan)
    for label in range(len(dataset.classes)):
        objects = dataset.truth.select(np.isin(dataset.truth.label, [label, ANY_CLASS]))
        hit, image = _judged(objects, ranked.select(ranked.label == label))
        found, total = copies[:, image[hit]], copies[:, objects.image[~objects.ignore]].sum(1, dtype=float)
        precision = found.cumsum(1, dtype=float) / np.maximum(copies[:, image].cumsum(1)[:, hit], 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        np.divide((envelope * found).sum(1), total, out=scores[:, label], where=total > 0)
    return scores


def _judged(objects: Objects, ranked: Predictions) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """For each detection that counts: whether it is right, and its image."""
    pairs = overlaps(ranked.xyxy, ranked.image, objects.xyxy, objects.image)
    # A detection is judged by its best overlap alone, even if that object is taken and another is free.
    close = np.flatnonzero((pairs.iou >= 0.5) & ~objects.crowd[pairs.second])
    close = close[np.lexsort((pairs.second[close], -pairs.iou[close], pairs.first[close]))]
    best = close[np.unique(pairs.first[close], return_index=True)[1]]
    detection, target = pairs.first[best], pairs.second[best]
    hit, skipped = np.zeros((2, len(ranked.score)), bool)
    hit[detection[np.unique(target, return_index=True)[1]]] = True
    skipped[detection[objects.ignore[target]]] = True  # a difficult object
    # VOC has no ignore regions. Those of other datasets absorb false positives, as in COCO.
    in_region = pairs.first[(pairs.share >= 0.5) & objects.crowd[pairs.second]]
    skipped[in_region[~hit[in_region]]] = True

    return hit[~skipped], ranked.image[~skipped]
