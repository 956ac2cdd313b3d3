"""COCO average precision. hotcoco computes it; the tests hold it equal to pycocotools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaod_core.data.dataset import ANY_CLASS, Dataset


class Predictions(NamedTuple):
    """Detections on a dataset as flat arrays, in pixels of the original images."""

    image: NDArray[np.int64]  # row of the dataset
    xyxy: NDArray[np.float32]
    label: NDArray[np.int64]  # index into the dataset's classes
    score: NDArray[np.float32]

    @classmethod
    def join(cls, parts: Sequence["Predictions"]) -> "Predictions":
        return cls._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


def _xywh(xyxy: NDArray[Any]) -> NDArray[np.float64]:
    xyxy = xyxy.astype(np.float64)
    return np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])


def match(dataset: Dataset, predictions: Predictions) -> Any:
    """A `COCOeval` over boxes of all sizes, after matching. Image and class ids are indices plus one."""
    import hotcoco

    objects = dataset.objects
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
        _xywh(objects.xyxy),
        area=objects.area,
        iscrowd=objects.ignore,
    )
    rows = np.column_stack(
        [predictions.image + 1, _xywh(predictions.xyxy), predictions.score, predictions.label + 1]
    )
    evaluation = hotcoco.COCOeval(truth, truth.load_res(rows), "bbox")
    parameters = evaluation.params
    parameters.area_rng, parameters.area_rng_lbl, parameters.max_dets = [[0, 1e10]], ["all"], [100]
    evaluation.params = parameters
    evaluation.evaluate()
    return evaluation


def coco_scores(dataset: Dataset, predictions: Predictions) -> dict[str, float]:
    """`mAP` (IoU 0.50 to 0.95), `AP50`, and `AP50/<class>`, over the classes that have objects."""
    evaluation = match(dataset, predictions)
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[..., 0, 0]  # (IoU thresholds, recalls, classes)
    scored = np.flatnonzero(precision[0, 0] >= 0)
    per_class = {f"AP50/{dataset.classes[label]}": float(precision[0, :, label].mean()) for label in scored}
    return {
        "mAP": float(precision[..., scored].mean()),
        "AP50": float(precision[0][:, scored].mean()),
        **per_class,
    }
