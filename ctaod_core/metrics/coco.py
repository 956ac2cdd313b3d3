"""COCO average precision. hotcoco computes it; the tests hold it equal to pycocotools."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaod_core.data.dataset import ANY_CLASS, Dataset
from ctaod_core.metrics.overlap import box_area, overlaps
from ctaod_core.metrics.predictions import Predictions, to_xywh

_IOU_50, _IOU_75 = 0, 5  # among the ten thresholds
_SIZES = {"s": 1, "m": 2, "l": 3}


def match(dataset: Dataset, predictions: Predictions, *, by_size: bool = False) -> Any:
    """A `COCOeval` after matching. Image and class ids are indices plus one."""
    import hotcoco

    objects = dataset.truth
    scored = np.unique(objects.label[~objects.ignore])
    # COCO knows no ignore region for every class, so each class gets a crowd box in its place.
    general = np.flatnonzero(objects.label == ANY_CLASS)
    specific = np.flatnonzero(objects.label != ANY_CLASS)
    labels = np.concatenate([objects.label[specific], np.tile(scored, len(general))])
    objects = objects.select(np.concatenate([specific, np.repeat(general, len(scored))]))
    truth = hotcoco.COCO.from_arrays(
        [{"id": row + 1, "width": 0, "height": 0} for row in range(len(dataset))],
        [{"id": label + 1, "name": str(label)} for label in range(len(dataset.classes))],
        objects.image + 1,
        labels + 1,
        to_xywh(objects.xyxy),
        area=objects.area,
        iscrowd=objects.ignore,
    )
    image, xyxy, label, score = predictions
    evaluation = hotcoco.COCOeval(
        truth, truth.load_res(np.column_stack([image + 1, to_xywh(xyxy), score, label + 1])), "bbox"
    )
    if not by_size:
        parameters = evaluation.params
        parameters.area_rng, parameters.area_rng_lbl, parameters.max_dets = [[0, 1e10]], ["all"], [100]
        evaluation.params = parameters
    evaluation.evaluate()
    return evaluation


def _accumulated(
    dataset: Dataset, predictions: Predictions, *, by_size: bool
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Precision (thresholds, recalls, classes, sizes, caps) and recall (thresholds, classes, sizes, caps)."""
    evaluation = match(dataset, predictions, by_size=by_size)
    evaluation.accumulate()
    curves = evaluation.eval
    return np.asarray(curves["precision"]), np.asarray(curves["recall"])


def coco_scores(dataset: Dataset, predictions: Predictions) -> dict[str, float]:
    """`mAP` (IoU 0.50 to 0.95), `AP50` and `AP50/<class>`, over the classes that have objects; else empty."""
    if dataset.objects.ignore.all():
        return {}
    precision = _accumulated(dataset, predictions, by_size=False)[0][..., 0, 0]
    scored = np.flatnonzero(precision[0, 0] >= 0)
    per_class = {f"AP50/{dataset.classes[label]}": float(precision[0, :, label].mean()) for label in scored}
    return {
        "mAP": float(precision[..., scored].mean()),
        "AP50": float(precision[0][:, scored].mean()),
        **per_class,
    }


def coco_summary(dataset: Dataset, predictions: Predictions) -> dict[str, Any]:
    """COCO's twelve numbers, and under `classes` the same for each class. None where there are no objects."""
    precision, recall = _accumulated(dataset, predictions, by_size=True)

    def twelve(classes: slice) -> dict[str, float | None]:
        own_precision, own_recall = precision[:, :, classes, :, -1], recall[:, classes]
        parts = {
            "mAP": own_precision[..., 0],
            "AP50": own_precision[_IOU_50, ..., 0],
            "AP75": own_precision[_IOU_75, ..., 0],
            **{f"AP{name}": own_precision[..., size] for name, size in _SIZES.items()},
            **{f"AR{cap}": own_recall[..., 0, index] for index, cap in enumerate((1, 10, 100))},
            **{f"AR{name}": own_recall[..., size, -1] for name, size in _SIZES.items()},
        }
        return {
            name: float(part[part >= 0].mean()) if (part >= 0).any() else None for name, part in parts.items()
        }

    classes = {name: twelve(slice(label, label + 1)) for label, name in enumerate(dataset.classes)}
    return {**twelve(slice(None)), "classes": classes}


def without_ignored_areas(dataset: Dataset, predictions: Predictions) -> tuple[Dataset, Predictions]:
    """WIDER Pedestrian's rule: boxes of either kind go if ignore regions cover over half of them in sum."""
    regions, objects = (dataset.objects.select(dataset.objects.ignore == flag) for flag in (True, False))

    def clear(xyxy: NDArray[Any], image: NDArray[np.int64]) -> NDArray[np.bool_]:
        pairs = overlaps(xyxy, image, regions.xyxy, regions.image)
        own, other = xyxy[pairs.first], regions.xyxy[pairs.second]
        # The challenge's script counts both end pixels of an intersection, but not of the box itself.
        sides = np.minimum(own[:, 2:], other[:, 2:]) - np.maximum(own[:, :2], other[:, :2]) + 1
        return np.bincount(pairs.first, sides.prod(1), len(image)) - 0.01 <= 0.5 * box_area(xyxy)

    kept = dataset.with_objects(objects.select(clear(objects.xyxy, objects.image)))
    return kept, predictions.select(clear(predictions.xyxy, predictions.image))
