"""Reading every image of a dataset once, to check it and to learn its size and content hash."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import signature
from ctaod_core.data.images import checked_size, image_digest
from ctaod_core.errors import InputError
from ctaod_core.hashing import content_key
from ctaod_core.progress import Advance, no_progress

_SCAN = pa.schema(
    [("height", pa.int64()), ("width", pa.int64()), ("turned", pa.bool_()), ("digest", pa.string())]
)


def missing_files(dataset: Dataset) -> list[str]:
    paths = dataset.table["path"].filter(dataset.table["encoded"].is_null()).to_pylist()
    return [path for path in paths if not signature(path)]


def files_key(dataset: Dataset) -> str:
    """Changes when any image file does, without reading one. Fails if images are missing."""
    paths, members, digests = (dataset.table[name].to_pylist() for name in ("path", "member", "digest"))
    versions = [digest or signature(path) for path, digest in zip(paths, digests, strict=True)]
    if not all(versions):
        missing = missing_files(dataset)
        raise InputError(
            f"{dataset.name}: {len(missing)} of {len(dataset)} images are missing, such as {missing[0]}; "
            "restore them, or name the folder that holds them with the dataset's `images` setting"
        )
    return content_key(paths, members, versions)


def scan_image(dataset: Dataset, row: int) -> dict[str, Any]:
    if digest := dataset.value("digest", row):
        return {
            "height": dataset.value("height", row),
            "width": dataset.value("width", row),
            "turned": False,
            "digest": digest,
        }
    encoded = dataset.encoded(row)
    height, width, turned = checked_size(encoded, dataset.image_name(row))
    return {
        "height": height,
        "width": width,
        "turned": turned,
        "digest": image_digest(encoded),
    }


def scan_images(dataset: Dataset, advance: Advance = no_progress) -> pa.Table:
    """Size and digest of each image."""
    rows = []
    with ThreadPoolExecutor() as pool:
        for scan in pool.map(lambda row: scan_image(dataset, row), range(len(dataset))):
            rows.append(scan)
            advance(1)
    return pa.Table.from_pylist(rows, _SCAN)


def index_dataset(dataset: Dataset, scan: pa.Table | None = None) -> Dataset:
    """The dataset with sizes and digests filled in, from `scan_images` or a cached result of it."""
    scan = scan_images(dataset) if scan is None else scan
    sides = ("width", "height")
    found = np.stack([scan[side].to_numpy() for side in sides], 1)
    declared = np.stack([pc.coalesce(dataset.table[side], scan[side]).to_numpy() for side in sides], 1)
    # A photo with an EXIF rotation may have been annotated as it is stored: the declared size tells.
    as_stored = scan["turned"].to_numpy() & (declared == found[:, ::-1]).all(1)
    for row in np.flatnonzero((declared != found).any(1) & ~as_stored)[:1]:
        actual, annotated = ("x".join(map(str, sizes[row])) for sizes in (found, declared))
        raise InputError(
            f"{dataset.image_name(row)}: the image is {actual}, but {dataset.name} says {annotated}, "
            "so its boxes would not fit; use the images that were annotated"
        )
    return dataset.with_columns(width=declared[:, 0], height=declared[:, 1], digest=scan["digest"])


def images_key(dataset: Dataset) -> str:
    """A hash of an indexed dataset's images, wherever they lie."""
    return content_key(dataset.table.select(["id", "digest", "width"]).to_pydict())


def dataset_key(dataset: Dataset) -> str:
    """A hash of an indexed dataset's images and annotations."""
    annotations = hashlib.sha256()
    for column in dataset.objects:
        annotations.update(column.tobytes())
    return content_key(dataset.classes, dataset.labelled, images_key(dataset), annotations.hexdigest())
