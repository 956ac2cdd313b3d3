"""KITTI's fog and rain renderings: centre crops that keep the labels of the whole image."""

from pathlib import Path

from ctaod_core.data.building import Record, object_record
from ctaod_core.data.files import depend_on
from ctaod_core.data.images import file_size
from ctaod_core.data.layout import ImageFinder
from ctaod_core.errors import InputError

_HEIGHT, _WIDTH = 352, 1216


def fit_to_crops(rows: list[Record], originals: ImageFinder) -> None:
    """Moves the boxes of each cropped image by its own offset, since the originals differ in size."""
    for row in rows:
        path = depend_on(Path(row["path"]))
        if not path.is_file() or file_size(path) != (_HEIGHT, _WIDTH):
            continue
        if (original := originals.find(row["id"])) is None:
            raise InputError(
                f"{path}: a {_WIDTH}x{_HEIGHT} crop; placing its boxes needs the size of the original, "
                f"{originals.path(row['id'])}, which is missing"
            )
        height, width = file_size(depend_on(Path(original)))
        offset = (width // 2 - _WIDTH // 2, height // 2 - _HEIGHT // 2) * 2
        kept = []
        for each in row["objects"]:
            limits = zip(each["xyxy"], offset, (_WIDTH, _HEIGHT) * 2, strict=True)
            box = [min(max(value - shift, 0), limit) for value, shift, limit in limits]
            moved = object_record(box, each["label"])
            if moved["area"] > 0:
                kept.append({**each, **{key: moved[key] for key in ("xyxy", "visible", "area")}})
        row["objects"] = kept
