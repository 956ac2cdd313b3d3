"""Times `equalise`, Direct-Test and `align` by turns on one corrupted domain.

python benchmarks/long_domain.py COCO_ROOT [--corruption spatter] [--images 128]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import cases
from contenders import Work, our_stream, race
from ctaod_core.adaptation.appearance import AppearanceSettings, collect_appearance
from ctaod_core.detectors.loading import load_detector
from ctaod_core.runtime import Runtime
from ctaod_dashboards.tables import table

_METHODS = ("direct", "equalise", "align")
_TURN = 16  # images
_START = 64  # images: they hold the guard's trial, and a later 64 hold one of its checks at a batch of 4
_SOURCE_IMAGES, _ALIGNED_IMAGES = 100, 24  # the values of `align`'s statistics do not change its time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("coco", type=Path, help="with val2017 and some of train2017")
    parser.add_argument("--detector", default=cases.DETR)
    parser.add_argument("--corruption", default="spatter")
    parser.add_argument("--images", type=int, default=2 * _START)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--short-side", type=int, default=384)
    options = parser.parse_args()
    runtime, detector, side = Runtime.select(), load_detector(options.detector), options.short_side
    source = cases.first_images(options.coco, "train", detector, _SOURCE_IMAGES)
    images = cases.first_images(options.coco, "val", detector, options.images)
    if len(images) <= _START:
        parser.error(f"it needs more than {_START} images")
    turns = [images.take(range(len(images))[start : start + _TURN]) for start in range(0, len(images), _TURN)]
    with tempfile.TemporaryDirectory() as name:
        cases.cache_statistics(detector, source.take(range(_ALIGNED_IMAGES)), side, runtime, Path(name))
        appearance = collect_appearance(detector, source, AppearanceSettings(), runtime, short_side=side)
        Path(name, AppearanceSettings.__name__).write_bytes(appearance.to_bytes())
        work = Work(options.detector, Path(name), turns, options.batch_size, side, runtime)
        outcomes = race(
            [partial(our_stream, name=each, corruption=options.corruption) for each in _METHODS], work
        )

    spans = slice(_START // _TURN), slice(_START // _TURN, None)
    speeds = [
        [sum(map(len, turns[span])) / sum(turn.seconds for turn in outcome.turns[span]) for span in spans]
        for outcome in outcomes
    ]
    rows = [
        [
            method,
            *(f"{own:.3g} ({own / direct:.2f})" for own, direct in zip(row, speeds[0], strict=True)),
        ]
        for method, row in zip(_METHODS, speeds, strict=True)
    ]
    print(f"{', '.join(runtime.describe().values())}; images a second (times Direct-Test's)\n")
    print(table(["Method", f"First {_START} images", "After them"], rows))


if __name__ == "__main__":
    main()
