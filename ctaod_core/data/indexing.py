"""Reading every image of a dataset once, to check it and to learn its size and content hash."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from ctaod_core.data.dataset import Dataset
from ctaod_core.data.images import checked_size
from ctaod_core.errors import InputError
from ctaod_core.hashing import content_key
from ctaod_core.progress import Advance, no_progress


def files_key(dataset: Dataset) -> str:
    """Changes when any image file does, without reading one. Fails if images are missing."""
    facts: list[object] = []
    missing = []
    for path, digest in zip(*dataset.table.select(["path", "digest"]).to_pydict().values(), strict=True):
        if digest is not None:
            facts.append(digest)
            continue
        try:
            status = Path(path).stat()
            facts.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except OSError:
            missing.append(path)
    if missing:
        raise InputError(
            f"{dataset.name}: {len(missing)} of {len(dataset)} images are missing, such as {missing[0]}; "
            "restore them, or name the folder that holds them with the dataset's `images` setting"
        )
    return content_key(facts)


def scan_images(dataset: Dataset, advance: Advance = no_progress) -> pa.Table:
    """Height, width and digest of each image."""

    def scan(row: int) -> dict[str, int | str]:
        encoded = dataset.encoded(row)
        height, width = checked_size(encoded, dataset.value("path", row))
        advance(1)
        return {"height": height, "width": width, "digest": hashlib.sha256(encoded).hexdigest()[:32]}

    with ThreadPoolExecutor() as pool:
        return pa.Table.from_pylist(list(pool.map(scan, range(len(dataset)))))


def index_dataset(dataset: Dataset, scan: pa.Table | None = None) -> Dataset:
    """The dataset with sizes and digests filled in, from `scan_images` or a cached result of it."""
    columns = (scan_images(dataset) if scan is None else scan).to_pydict()
    declared = zip(dataset.table["width"].to_pylist(), dataset.table["height"].to_pylist(), strict=True)
    for row, (width, height) in enumerate(declared):
        found = columns["width"][row], columns["height"][row]
        if width and height and (width, height) != found:
            raise InputError(
                f"{dataset.value('path', row)}: the image is {found[0]}x{found[1]}, but {dataset.name} "
                f"says {width}x{height}, so its boxes would not fit; use the images that were annotated"
            )
    return dataset.with_columns(**columns)


def dataset_key(dataset: Dataset) -> str:
    """A hash of an indexed dataset's images and annotations, wherever they lie."""
    annotations = hashlib.sha256(b"".join(field.tobytes() for field in dataset.objects)).hexdigest()
    images = dataset.table.select(["id", "digest"]).to_pydict()
    return content_key(dataset.classes, images, annotations)
