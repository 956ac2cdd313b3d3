"""`ctaod download coco`: val2017, and a sample of train2017 for source statistics."""

import argparse
import json
import os
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ctaod_core.data.files import reading
from ctaod_core.data.images import checked_size
from ctaod_core.data.layout import relative_name
from ctaod_core.errors import InputError
from ctaod_core.hashing import file_digest
from ctaod_platform.commands import Outcome
from ctaod_platform.console import progress
from ctaod_platform.download import fetch, unpack
from ctaod_platform.filesystems import replacing


class Archive(NamedTuple):
    path: str  # on the server
    size: int
    sha256: str


ANNOTATIONS = Archive(
    "annotations/annotations_trainval2017.zip",
    252_907_541,
    "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
)
IMAGES = Archive(
    "zips/val2017.zip", 815_585_330, "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"
)
_VAL, _TRAIN = "annotations/instances_val2017.json", "annotations/instances_train2017.json"
_SAMPLE = "annotations/instances_train2017_sample.json"
_MAX_IMAGE_BYTES = 2**24
_CONNECTIONS = 8


def execute(arguments: argparse.Namespace) -> Outcome:
    if not arguments.mirror.startswith(("http://", "https://")):
        raise InputError(f"--mirror {arguments.mirror}: give an http:// or https:// address")
    if arguments.source_images < 0:
        raise InputError("--source-images cannot be negative")
    folder = (arguments.to or Path(os.environ.get("CTAOD_DATA", ".")) / "coco").expanduser().absolute()
    server = arguments.mirror.rstrip("/")
    with reading(folder):
        annotations, images = (_archive(server, archive, folder) for archive in (ANNOTATIONS, IMAGES))
        unpack(images, folder, lambda name: name.startswith("val2017/"))
        unpack(annotations, folder, lambda name: name == _VAL)
        # Beside a whole training set a sample would add nothing, and make the train split ambiguous.
        sampled = (
            0
            if (folder / _TRAIN).exists()
            else _source_sample(server, annotations, folder, arguments.source_images)
        )
    text = (
        f"{folder} holds val2017 and {sampled:,} sampled training images. Give it as --source and --target.\n"
        f"{folder / 'archives'} is needed only to repeat this command without downloading again.\n"
    )
    return Outcome({"path": str(folder), "source_images": sampled}, text)


def _archive(server: str, archive: Archive, folder: Path) -> Path:
    def check(file: Path) -> None:
        if file_digest(file) != archive.sha256:
            raise ValueError("its SHA-256 is not the published archive's")

    target = folder / "archives" / Path(archive.path).name
    with progress(target.name, archive.size, "bytes") as bar:
        fetch(f"{server}/{archive.path}", target, archive.size, check, bar.update)
    return target


def _source_sample(server: str, annotations: Path, folder: Path, count: int) -> int:
    if count == 0:
        return 0
    with zipfile.ZipFile(annotations) as archive, archive.open(_TRAIN) as file:
        document = json.load(file)
    # A prefix of one fixed order, so that a larger sample reuses a smaller one's images.
    images = sorted(document["images"], key=lambda image: image["id"])
    random.Random(0).shuffle(images)
    images = images[:count]

    def download(image: dict[str, Any]) -> None:
        # COCO publishes no checksums of single images.
        def check(file: Path) -> None:
            if sorted(checked_size(file.read_bytes(), name)[:2]) != sorted((image["height"], image["width"])):
                raise ValueError("the image has another size than its annotation")

        name = f"train2017/{relative_name(image['file_name'])}"
        fetch(f"{server}/{name}", folder / name, _MAX_IMAGE_BYTES, check)

    with ThreadPoolExecutor(_CONNECTIONS) as pool, progress("Source sample", len(images), "images") as bar:
        for _ in pool.map(download, images):
            bar.update()
    ids = {image["id"] for image in images}
    document |= {
        "images": images,
        "annotations": [each for each in document["annotations"] if each["image_id"] in ids],
    }
    with replacing(folder / _SAMPLE) as partial:
        partial.write_text(json.dumps(document))
    return len(images)
