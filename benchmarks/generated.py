"""Synthetic annotations and detections with COCO's proportions: 80 classes, about 7 boxes an image."""

from typing import Any

import numpy as np

_CLASSES, _BOXES_PER_IMAGE, _WIDTH, _HEIGHT = 80, 7.3, 640, 480


def _boxes(random: np.random.Generator, count: int) -> np.ndarray:
    sides = np.exp(random.normal(4, 0.9, (count, 2))).clip(4, 400)
    return np.hstack([random.random((count, 2)) * ([_WIDTH, _HEIGHT] - sides), sides]).round(2)


def _labels(random: np.random.Generator, count: int) -> np.ndarray:
    """The first class, like COCO's person, has about a third of the boxes."""
    return np.where(random.random(count) < 0.3, 1, random.integers(2, _CLASSES + 1, count))


def annotations(images: int, size: tuple[int, int] = (_WIDTH, _HEIGHT)) -> dict[str, Any]:
    random, count = np.random.default_rng(0), int(images * _BOXES_PER_IMAGE)
    columns = random.integers(1, images + 1, count), _labels(random, count), _boxes(random, count)
    return {
        "info": {},
        "images": [
            {"id": number, "file_name": f"{number:012d}.png", "width": size[0], "height": size[1]}
            for number in range(1, images + 1)
        ],
        "categories": [{"id": number, "name": f"class {number}"} for number in range(1, _CLASSES + 1)],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": label,
                "bbox": box,
                "area": round(0.6 * box[2] * box[3], 2),
                "iscrowd": int(number % 80 == 0),
            }
            for number, (image, label, box) in enumerate(zip(*(c.tolist() for c in columns), strict=True), 1)
        ],
    }


def detections(truth: dict[str, Any], per_image: int) -> list[dict[str, Any]]:
    """Three near each object, and false ones to fill each image."""
    random = np.random.default_rng(1)
    objects: dict[int, list[Any]] = {image["id"]: [] for image in truth["images"]}
    for each in truth["annotations"]:
        objects[each["image_id"]] += [each] * 3
    found = []
    for image, own in objects.items():
        boxes, labels, scores = (
            _boxes(random, per_image),
            _labels(random, per_image),
            random.random(per_image),
        )
        for slot, each in enumerate(own[:per_image]):
            boxes[slot] = each["bbox"] + random.normal(0, 0.07, 4) * np.tile(each["bbox"][2:], 2)
            labels[slot] = each["category_id"]
        scores[len(own) :] *= 0.6
        found += [
            {"image_id": image, "category_id": label, "bbox": box, "score": score}
            for label, box, score in zip(
                labels.tolist(), boxes.round(2).tolist(), scores.round(5).tolist(), strict=True
            )
        ]
    return found
