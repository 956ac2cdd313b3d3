"""Times opening a COCO dataset as a job does: first with an empty store, then from its cache.

python benchmarks/indexing.py [--images 12000 120000 1200000]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from PIL import Image

import generated
from ctaod_core.data.images import encode_losslessly
from ctaod_dashboards.tables import table
from ctaod_platform.specs import DatasetSpec
from ctaod_platform.stages.datasets import Datasets
from ctaod_platform.store import Store

_SIZE = (4, 3)  # tiny images leave the cost of the index itself; real ones add their decoding, once
_LINKS_PER_FILE = 50_000  # file systems limit them


def write_dataset(root: Path, images: int) -> None:
    document, png = generated.annotations(images, _SIZE), encode_losslessly(Image.new("RGB", _SIZE))
    for folder in ("annotations", "val2017"):
        (root / folder).mkdir(parents=True)
    (root / "annotations/instances_val2017.json").write_text(json.dumps(document))
    for number, image in enumerate(document["images"]):
        if number % _LINKS_PER_FILE == 0:
            (original := root / f".{number}").write_bytes(png)
        (root / "val2017" / image["file_name"]).hardlink_to(original)


def seconds_to_open(root: Path, images: int) -> float:
    started = time.perf_counter()
    datasets = Datasets(Store(str(root / "store")), str(root))
    dataset = datasets.indexed(datasets.selected(DatasetSpec(path="coco"), "val"))
    if len(dataset) != images or dataset.table["digest"].null_count:
        raise SystemExit("the index is incomplete")
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[12_000, 120_000])
    rows = []
    for count in parser.parse_args().images:
        with tempfile.TemporaryDirectory() as scratch:
            write_dataset(Path(scratch, "coco"), count)
            first, *again = (seconds_to_open(Path(scratch), count) for _ in range(4))
        rows.append([f"{count:,}", f"{first:.2f}", f"{sorted(again)[1]:.2f}"])
    print(table(["Synthetic images", "First opening, s", "From the cache, s"], rows))
