"""Times ctaod and a plain baseline by turns, checks that their outputs agree, and prints the table.

python benchmarks/speed.py COCO_ROOT [--detectors resnet50] [--work direct align] [--batch-size 1]

It needs neither Ray nor MLflow. For the platform, see sweep.py and scale.py.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_iou

import cases
from contenders import (
    Outcome,
    Work,
    our_stream,
    our_training,
    race,
    rapt_weighing,
    stock_stream,
    stock_training,
)
from ctaod_core.data.images import resized_size
from ctaod_core.detectors.checkpoints import detector_bytes
from ctaod_core.detectors.loading import load_detector
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.runtime import Runtime
from ctaod_dashboards.tables import table

_KINDS = ("direct", "align", "skip", "train", "rapt")
_SKIP_PERIOD = 10
_SOURCE_IMAGES, _SOURCE_SIDE = 24, 320  # the statistics' values do not change the time
_BEST_BOXES = 10
_LEAST_SHARED_BOXES, _MOST_LOSS_GAP = 0.7, 0.25
# Faster R-CNN R50-FPN on one image of 800 x 1216: the part that grows with its area, and the box head.
_GFLOP = {"direct": (364, 29), "align": (632, 58)}
_HEADER = [
    *("Work", "Images/s", "Stock", "Stock, bf16", "Times stock", "Times bf16"),
    *("Peak MB", "Stock's", "Warm-up, s", "Agreement"),
]


def prepare(name: str, options: argparse.Namespace, folder: Path, runtime: Runtime) -> str:
    """The weights' name or path. `folder` gets the source statistics."""
    weights = cases.DETR if name == "detr" else str(folder / "model.safetensors")
    if name != "detr":
        Path(weights).write_bytes(
            detector_bytes(cases.calibrated_faster_rcnn(name, options.coco, options.short_side))
        )
    if {"align", "skip"} & set(options.work):
        sample = cases.first_images(options.coco, "train", detector := load_detector(weights), _SOURCE_IMAGES)
        cases.cache_statistics(detector, sample, min(_SOURCE_SIDE, options.short_side), runtime, folder)
    return weights


def shared_boxes(ours: Predictions, theirs: Predictions) -> float:
    """The share of their best boxes that we find too, with the same class and an IoU of 0.5."""
    hits = []
    for image in np.unique(theirs.image):
        wanted, found = theirs.select(theirs.image == image).best_first(), ours.select(ours.image == image)
        wanted = wanted.select(np.arange(len(wanted.score)) < _BEST_BOXES)
        overlap = box_iou(torch.from_numpy(wanted.xyxy), torch.from_numpy(found.xyxy)).numpy()
        hits += list(((overlap >= 0.5) & (wanted.label[:, None] == found.label)).any(1))
    return float(np.mean(hits))


def stock_boxes(work: Work) -> Predictions | None:
    """On the first timed images, padded as ours are: under random heads, other padding means other boxes."""
    batch_size = 1 if work.runtime.has_free_shapes else work.batch_size
    first = replace(
        work,
        turns=[work.turns[1].take(range(max(batch_size, min(4, len(work.turns[1])))))],
        batch_size=batch_size,
    )
    return race([partial(stock_stream, adapts=False, tuned=False)], first)[0].turns[0].found


def agreement(ours: Outcome, stock: Outcome, expected: Predictions | None) -> str:
    said, agrees = [], True
    if expected and (found := ours.turns[1].found):
        said.append(f"{(share := shared_boxes(found, expected)):.0%} of boxes")
        agrees &= share >= _LEAST_SHARED_BOXES
    if (loss := ours.turns[-1].loss) and (other := stock.turns[-1].loss):
        said.append(f"loss within {(gap := abs(loss / other - 1)):.0%}")
        agrees &= gap <= _MOST_LOSS_GAP
    return ("" if agrees else "NO: ") + ", ".join(said)


def row(
    label: str, images: int, ours: Outcome, baselines: Sequence[Outcome], expected: Predictions | None = None
) -> list[str]:
    return [
        label,
        *(f"{images / each.seconds:.3g}" for each in (ours, *baselines)),
        *(f"{each.seconds / ours.seconds:.2f}" for each in baselines),
        *(f"{each.megabytes:.0f}" for each in (ours, baselines[0])),
        f"{ours.warmup_seconds:.1f}",
        agreement(ours, baselines[0], expected),
    ]


def peak_gflops(runtime: Runtime) -> float:
    """Of the fastest of some large matrix products."""
    side, seconds = 8192 if runtime.device.type == "cuda" else 2048, []
    matrix = torch.randn(side, side, device=runtime.device, dtype=runtime.dtype)
    for _ in range(10):
        runtime.synchronize()
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        runtime.synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds) / 1e9


def limit_reached(kind: str, work: Work, ours: Outcome) -> str:
    sizes = [
        resized_size(*turn.size(n), work.short_side) for turn in work.turns[1:] for n in range(len(turn))
    ]
    needed = sum(_GFLOP[kind][0] * math.prod(size) / (800 * 1216) + _GFLOP[kind][1] for size in sizes)
    peak = peak_gflops(work.runtime)
    return f"{kind} reaches {needed / ours.seconds / peak:.0%} of this device's {peak:.0f} GFLOP/s"


class Bench:
    """One detector. Each kind of work gives the table's rows, or a note."""

    def __init__(self, name: str, options: argparse.Namespace, folder: Path, runtime: Runtime) -> None:
        self._name, self._options, self._folder, self._runtime = name, options, folder, runtime
        self._weights = prepare(name, options, folder, runtime)
        self._per_turn = max(options.images, options.batch_size)
        self._images = options.turns * self._per_turn
        detector = load_detector(self._weights)
        self._dataset = cases.first_images(options.coco, "val", detector, 1 + _SKIP_PERIOD * self._images)
        # A GPU prepares much for each shape; a CPU's warm-up would only double the time.
        self._work = self._work_of(options.turns, 1 if runtime.device.type == "cpu" else self._images)
        self._expected = stock_boxes(self._work) if {"direct", "align"} & set(options.work) else None

    def measure(self, kind: str, notes: list[str]) -> Iterator[list[str]]:
        if kind in ("direct", "align"):
            yield self._stream(kind, notes)
        elif kind == "skip":
            notes.append(self._skipping())
        elif self._name != "detr" and kind == "train":
            trainings = (partial(stock_training, tuned=each) for each in (False, True))
            ours, *baselines = race([partial(our_training, objectives="plain"), *trainings], self._work)
            yield row(f"{self._name} training", self._images, ours, baselines)
        elif self._name != "detr":
            (ours,) = race([rapt_weighing], self._work)
            own = sum(turn.rapt_seconds for turn in ours.turns[1:])
            notes.append(f"{self._name} RAPT adds {own / (ours.seconds - own):.1%} to an eager training step")

    def _stream(self, kind: str, notes: list[str]) -> list[str]:
        stock = (partial(stock_stream, adapts=kind == "align", tuned=each) for each in (False, True))
        ours, *baselines = race([partial(our_stream, name=kind), *stock], self._work)
        if self._name == "resnet50":
            notes.append(f"{self._name} {limit_reached(kind, self._work, ours)}")
        boxes = sum(len(turn.found.score) for turn in ours.turns[1:] if turn.found)
        notes.append(f"{self._name} {kind} finds {boxes / self._images:.0f} boxes an image")
        return row(f"{self._name} {kind}", self._images, ours, baselines, self._expected)

    def _skipping(self) -> str:
        # As with any thresholds, each forward pass must be ready for an update.
        settings: dict[str, Any] = {"tau1": "inf", "tau2": "inf", "forced_period": _SKIP_PERIOD}
        turns = math.ceil(self._options.turns / _SKIP_PERIOD) * _SKIP_PERIOD
        ours, direct = race(
            [partial(our_stream, name="align-skip", **settings), partial(our_stream, name="direct")],
            self._work_of(turns, self._options.batch_size),
        )
        share = direct.seconds / ours.seconds
        return f"{self._name} align-skip at 10% updates runs at {share:.2f} of our Direct-Test"

    def _work_of(self, turns: int, warm_up: int) -> Work:
        options, count = self._options, len(self._dataset)
        rows = [
            (np.arange(warm_up) + (warm_up > options.batch_size)) % count,
            *(np.arange(1, 1 + turns * self._per_turn) % count).reshape(turns, -1).tolist(),
        ]
        datasets = [self._dataset.take(own) for own in rows]
        return Work(
            self._weights, self._folder, datasets, options.batch_size, options.short_side, self._runtime
        )


def main() -> int:
    runtime = Runtime.select()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("coco", type=Path, help="with val2017 and some of train2017")
    parser.add_argument(
        "--detectors", nargs="+", default=["resnet50"], help="resnet50, resnet18, swin-t or detr"
    )
    parser.add_argument("--work", nargs="+", choices=_KINDS, default=_KINDS)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--short-side", type=int, default=800)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--images", type=int, default=4 if runtime.device.type == "cpu" else 160, help="a turn"
    )
    options = parser.parse_args()
    if max(options.images, options.batch_size) % options.batch_size:
        parser.error("--images must be whole batches")
    notes: list[str] = []
    rows: list[list[str]] = []
    for name in options.detectors:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(name, options, Path(folder), runtime)
            rows += [each for kind in options.work for each in bench.measure(kind, notes)]
    print(
        f"{', '.join(runtime.describe().values())}; batch {options.batch_size}, side {options.short_side}\n"
    )
    print(*[table(_HEADER, rows), ""] * bool(rows), *notes, sep="\n")
    return any(each[-1].startswith("NO") for each in rows)


if __name__ == "__main__":
    sys.exit(main())
