"""Both papers' benchmarks in miniature, under one root, as the shipped configs expect them."""

import itertools

import miniatures
from ctaod_core.data.class_maps.coco_names import COCO_CLASSES, COCO_IDS
from miniatures import put

SHIFT_CONDITIONS = [
    *((weather, "daytime") for weather in ("cloudy", "overcast", "foggy", "rainy")),
    *(("clear", time) for time in ("dawn/dusk", "night", "daytime")),
]
SHIFT_CLASSES = ("truck", "bus", "motorcycle", "bicycle")
KITTI_CLASSES = ("Van", "Truck", "Person_sitting", "Cyclist", "Tram", "Misc", "DontCare")


def with_rare(frames, classes):
    """A recipe needs a box of each of its classes."""
    return [
        frames[0]._replace(boxes=[*frames[0].boxes, *((name, 2, 2, 12, 12) for name in classes)]),
        *frames[1:],
    ]


def _write_generalization(root):
    """No two of them share a street."""
    seeds = itertools.count(1)

    def frames(count=3):
        return miniatures.frames(count, seed=next(seeds), cars=4, pedestrians=5)

    miniatures.sim10k(root / "sim10k", frames(12))
    for split in ("train", "val"):
        miniatures.bdd100k(root / "bdd100k", frames(), split)
        miniatures.cityscapes(root / "cityscapes", frames()[:2], split)
        miniatures.citypersons(root / "cityscapes", frames()[:2], split, "bonn")
        miniatures.caltech(root / "caltech", frames(), "text", "set00" if split == "train" else "set06")
        miniatures.crowdhuman(root / "crowdhuman", frames(), split)
        miniatures.wider_pedestrian(root / "wider-pedestrian", frames(), split)
        for time in ("day", "night"):
            miniatures.ecp(root / "ecp", frames(), split, time)


def write(root):
    train, val = miniatures.frames(12, split="train"), miniatures.frames(14)
    ids = dict(zip(COCO_CLASSES, COCO_IDS, strict=True))
    miniatures.coco(root / "coco", with_rare(train, COCO_CLASSES), "train", ids)
    miniatures.coco(root / "coco", val[:3], "val", ids)
    _write_generalization(root)
    miniatures.acdc(root / "acdc", val[:8])

    miniatures.shift(root / "shift", with_rare(train, SHIFT_CLASSES), "train")
    conditions = [{"weather_coarse": weather, "timeofday_coarse": time} for weather, time in SHIFT_CONDITIONS]
    miniatures.shift(root / "shift", val, videos=conditions[::-1])
    drives = [{"shift_type": f"clear_to_{weather}"} for weather in ("foggy", "rainy") * 2]
    for speed in ("10x", "100x"):
        miniatures.shift(
            root / "shift", val[:5] * 4, backend="hdf5", subset=f"continuous/images/{speed}", videos=drives
        )

    miniatures.kitti(root / "kitti", with_rare(train, KITTI_CLASSES) + with_rare(val[:3], ["DontCare"]))
    for split, numbers in (("train", range(12)), ("test", range(12, 15))):
        put(root / f"kitti/splits/{split}.txt", "".join(f"{number:06d}.png\n" for number in numbers))
    for folder, weather in (("fog/fog_30", "fog"), ("rain/200mm", "rain")):
        for number, frame in enumerate(miniatures.frames(3, weather=weather), start=12):
            put(root / f"kitti/{folder}/{number:06d}.png", frame.image)
