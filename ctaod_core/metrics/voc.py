"""Pascal VOC's AP at IoU 0.5, over all recall points as since 2010."""

from typing import Any

import numpy as np

from ctaod_core.data.dataset import ANY_CLASS, Dataset, Objects
from ctaod_core.metrics.overlap import overlaps
from ctaod_core.metrics.predictions import Predictions


def voc_summary(dataset: Dataset, predictions: Predictions) -> dict[str, Any]:
    """`AP50`, and under `classes` each class's. None where there are no objects."""
    objects, ranked = dataset.truth, predictions.best_first()
    scores = {
        name: _average_precision(
            objects.select(np.isin(objects.label, [label, ANY_CLASS])), ranked.select(ranked.label == label)
        )
        for label, name in enumerate(dataset.classes)
    }
    defined = [score for score in scores.values() if score is not None]
    return {
        "AP50": float(np.mean(defined)) if defined else None,
        "classes": {name: {"AP50": score} for name, score in scores.items()},
    }


def _average_precision(objects: Objects, ranked: Predictions) -> float | None:
    if objects.ignore.all():
        return None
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

    hit = hit[~skipped]
    precision = hit.cumsum() / np.arange(1, len(hit) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1][hit].sum() / (~objects.ignore).sum())
