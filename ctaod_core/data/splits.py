"""The named splits: each is the settings of a split in a config, which the user's own override.

The real ones are those of Zhang et al. (arXiv 2203.14387). Paths start at the root of all datasets.
"""

from collections.abc import Mapping
from typing import Any

_CARS = {name: {"path": name, "class_map": "car"} for name in ("bdd100k", "cityscapes", "sim10k", "kitti")}
_CARS["cityscapes"]["format"] = "cityscapes"
_PEOPLE = {
    name: {"path": name, "class_map": "person"}
    for name in ("caltech", "citypersons", "coco", "crowdhuman", "ecp", "wider-pedestrian")
}
_PEOPLE["citypersons"] |= {"path": "cityscapes", "format": "citypersons"}  # they label Cityscapes' images
_DAYTIME_ONLY = {"ecp"}


def _real(label: str, datasets: Mapping[str, dict[str, str]], sources: str, targets: str) -> dict[str, Any]:
    def dataset(name: str, split: str) -> dict[str, str]:
        return {**datasets[name], "split": f"day {split}" if name in _DAYTIME_ONLY else split}

    return {
        "classes": [label],
        "sources": [dataset(name, "train") for name in sources.split()],
        "targets": [{"name": name, "dataset": dataset(name, "val")} for name in targets.split()],
    }


def _people(sources: str, targets: str) -> dict[str, Any]:
    return _real("person", _PEOPLE, sources, targets) | {"clip_boxes": False}  # full bodies leave the image


def _synthetic(source: dict[str, Any], **targets: dict[str, Any]) -> dict[str, Any]:
    return {
        "classes": ["car", "person"],
        "sources": [{"scenes": {"images": 800, "split": "train", **source}}],
        "targets": [{"name": name, "dataset": {"scenes": scenes}} for name, scenes in targets.items()],
        # Their people are 16 to 47 pixels tall, and the subsets start at 20 and at 50.
        "miss_rate": {"height_scale": 2.5},
    }


_LEAVE_ONE_OUT = {
    f"leave-out-{target}": _real("car", _CARS, " ".join(name for name in _CARS if name != target), target)
    for target in _CARS
}
_SAME_DATASET = {f"same-{name}": _people(name, name) for name in ("ecp", "crowdhuman", "wider-pedestrian")}
NAMED_SPLITS: dict[str, dict[str, Any]] = {
    **_LEAVE_ONE_OUT,
    "dense-to-sparse": _people("crowdhuman ecp", "citypersons caltech wider-pedestrian"),
    "sparse-to-dense": _people("citypersons caltech wider-pedestrian", "crowdhuman ecp"),
    "open-to-driving": _people("crowdhuman wider-pedestrian", "ecp caltech citypersons"),
    "driving-to-open": _people("ecp caltech citypersons", "crowdhuman wider-pedestrian"),
    "random-ecp-citypersons": _people("ecp citypersons", "crowdhuman caltech wider-pedestrian coco"),
    "random-ecp-caltech": _people("ecp caltech", "crowdhuman wider-pedestrian coco"),
    **_SAME_DATASET,
    "synthetic-density": _synthetic({"pedestrians": 1.5}, crowded={"pedestrians": 12}),
    "synthetic-context": _synthetic({}, park={"place": "park"}),
    "synthetic-link": _synthetic({"link": 0.9}, unlinked={"link": 0.5}, reversed={"link": 0.1}),
}
SPLIT_GROUPS: dict[str, list[str]] = {
    "leave-one-out": list(_LEAVE_ONE_OUT),
    "density": ["dense-to-sparse", "sparse-to-dense"],
    "context": ["open-to-driving", "driving-to-open"],
    "random": ["random-ecp-citypersons", "random-ecp-caltech"],
    "same-dataset": list(_SAME_DATASET),
}
