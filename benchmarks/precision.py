"""What bf16 costs in mAP, on trained weights.

python benchmarks/precision.py DETECTOR DATASET [--images 200] [--short-side PX]
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import cases
from contenders import Work, our_stream, race, stock_stream
from ctaod_core.detectors.loading import load_detector
from ctaod_core.metrics.coco import coco_scores
from ctaod_core.runtime import Runtime
from ctaod_dashboards.tables import percent, table

_MOST_POINTS = 0.3


def rows(options: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    detector, runtime = load_detector(options.detector), Runtime.select()
    dataset = cases.first_images(options.dataset, "val", detector, options.images)
    side = options.short_side or detector.short_side
    if "align" in options.methods:
        cases.cache_statistics(
            detector, cases.first_images(options.dataset, "train", detector, 48), side, runtime, folder
        )
    work = Work(options.detector, folder, [dataset], 4, side, runtime)
    exact = replace(work, runtime=replace(runtime, dtype=torch.float32, compiles=False))
    for name in options.methods:
        ours = partial(our_stream, name=name)
        stock = partial(stock_stream, adapts=name == "align", tuned=False)
        outcomes = *race([ours], work), *race([ours, *[stock] * options.stock], exact)
        scores = [coco_scores(dataset, found)["mAP"] for each in outcomes if (found := each.turns[0].found)]
        yield [name, f"{100 * (scores[0] - scores[1]):+.2f}", *(percent(score, 2) for score in scores)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("detector", help=f"{cases.DETR}, or a Faster R-CNN of ours")
    parser.add_argument("dataset", type=Path, help="with a train and a val split")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--short-side", type=int)
    parser.add_argument("--methods", nargs="+", choices=["direct", "align"], default=["direct", "align"])
    parser.add_argument(
        "--stock", action="store_true", help="also the stock library, which resizes and pads otherwise"
    )
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        found = list(rows(options, Path(scratch)))
    print(table(["Method", "Difference", "mAP", "in fp32", *["Stock, fp32"] * options.stock], found))
    sys.exit(any(abs(float(row[1])) > _MOST_POINTS for row in found))
