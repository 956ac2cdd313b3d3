"""What bf16 and the other shortcuts cost in mAP, on trained weights, beside the stock library in fp32.

python benchmarks/precision.py DETECTOR DATASET [--images 200] [--short-side PX]
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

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
    cases.cache_statistics(
        detector, cases.first_images(options.dataset, "train", detector, 48), side, runtime, folder
    )
    work = Work(options.detector, folder, [dataset], 4, side, runtime)
    for name in options.methods:
        stock = partial(stock_stream, adapts=name == "align", tuned=False)
        turns = [each.turns[0] for each in race([partial(our_stream, name=name), stock], work)]
        ours, theirs = (coco_scores(dataset, turn.found)["mAP"] for turn in turns if turn.found)
        speeds = (f"{len(dataset) / turn.seconds:.3g}" for turn in turns)
        yield [name, percent(ours, 2), percent(theirs, 2), f"{100 * (ours - theirs):+.2f}", *speeds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("detector", help=f"{cases.DETR}, or a Faster R-CNN of ours")
    parser.add_argument("dataset", type=Path, help="with a train and a val split")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--short-side", type=int)
    parser.add_argument("--methods", nargs="+", choices=["direct", "align"], default=["direct", "align"])
    with TemporaryDirectory() as scratch:
        header = ["Method", "mAP", "Stock, fp32", "Difference", "Images/s", "Stock's"]
        print(table(header, found := list(rows(parser.parse_args(), Path(scratch)))))
    sys.exit(any(abs(float(row[3])) > _MOST_POINTS for row in found))
