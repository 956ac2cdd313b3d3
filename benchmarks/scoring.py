"""Times scoring from files to numbers, beside pycocotools and hotcoco, and checks that the numbers agree.

python benchmarks/scoring.py [--images 5000] [--citypersons TRUTH DETECTIONS]
"""

import argparse
import importlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

import generated
from commands import ctaod
from ctaod_core.data.reading import read_dataset
from ctaod_core.data.results import read_results
from ctaod_core.metrics.coco import coco_summary
from ctaod_core.metrics.miss_rate import miss_rate_summary
from ctaod_dashboards.tables import table

TWELVE = ("mAP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def timed(work: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    """The median seconds, and the result."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds)), result


def command(*arguments: object) -> Any:
    return ctaod("score", *arguments)[1]


def rival(loader: str, evaluator: str, truth: Path, found: Path) -> list[float]:
    with redirect_stdout(io.StringIO()):
        annotations = importlib.import_module(loader).COCO(str(truth))
        evaluation = importlib.import_module(evaluator).COCOeval(
            annotations, annotations.loadRes(str(found)), "bbox"
        )
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return list(evaluation.stats)


def coco_table(images: int, folder: Path) -> str:
    truth, found = folder / "truth.json", folder / "found.json"
    truth.write_text(json.dumps(document := generated.annotations(images)))
    found.write_text(json.dumps(generated.detections(document, 100)))
    del document

    def from_files() -> Any:
        dataset = read_dataset(truth)
        return coco_summary(dataset, read_results(found, dataset).predictions)

    dataset = read_dataset(truth)
    predictions = read_results(found, dataset).predictions
    runs = {
        "ctaod, arrays in memory": timed(lambda: coco_summary(dataset, predictions)),
        "ctaod, from files": timed(from_files),
        "ctaod score, a new process": timed(lambda: command(truth, found)),
        "hotcoco, from files": timed(lambda: rival("hotcoco", "hotcoco", truth, found)),
        "pycocotools, from files": timed(
            lambda: rival("pycocotools.coco", "pycocotools.cocoeval", truth, found), 1
        ),
    }
    reference_seconds, reference = runs["pycocotools, from files"]
    rows = []
    for name, (seconds, result) in runs.items():
        numbers = [result[key] for key in TWELVE] if isinstance(result, dict) else result
        difference = np.abs(np.subtract(numbers, reference)).max()
        if difference > 1e-6:
            raise SystemExit(f"{name} differs from pycocotools by {difference}")
        rows.append([name, f"{seconds:.2f}", f"{reference_seconds / seconds:.1f}", f"{difference:.0e}"])
    return table([f"{images:,} synthetic images x 100", "Seconds", "Times pycocotools", "Difference"], rows)


def miss_rate_table(truth: Path, found: Path) -> str:
    def from_files() -> Any:
        dataset = read_dataset(truth)
        label = dataset.classes.index("pedestrian")
        results = read_results(found, dataset)
        return miss_rate_summary(dataset, results.predictions, label)

    runs = {
        "ctaod, from files": timed(from_files),
        "ctaod score, a new process": timed(lambda: command(truth, found, "--metric", "miss-rate")),
    }
    rows = [
        [name, f"{seconds:.2f}", f"{result['reasonable']:.6f}"] for name, (seconds, result) in runs.items()
    ]
    return table(["Miss rate, four subsets", "Seconds", "Reasonable"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--citypersons", type=Path, nargs=2, metavar=("TRUTH", "DETECTIONS"))
    options = parser.parse_args()
    if options.citypersons:
        print(miss_rate_table(*options.citypersons), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        print(coco_table(options.images, Path(scratch)))
