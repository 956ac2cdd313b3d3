import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctaod_core.data.building import build_dataset, from_xywh, object_record
from ctaod_core.data.reading import read_dataset
from ctaod_core.data.results import read_results
from ctaod_core.metrics.miss_rate import RULES, Rules, Subset, miss_rate_summary, subset_curves
from ctaod_core.metrics.predictions import Predictions


def dataset_of(frames):
    """Each frame is a list of x, y, w, h, ignore, and perhaps a visibility."""
    rows = [
        {
            "id": str(number),
            "objects": [
                object_record(from_xywh(b[:4]), "person", ignore=bool(b[4]), visibility=[*b, 1][5])
                for b in boxes
            ],
        }
        for number, boxes in enumerate(frames)
    ]
    return build_dataset("frames", rows, ["person"])


def predictions_of(frames):
    rows = np.array([[n, *from_xywh(b[:4]), b[4]] for n, boxes in enumerate(frames) for b in boxes]).reshape(
        -1, 6
    )
    return Predictions(rows[:, 0].astype(int), rows[:, 1:5], np.zeros(len(rows), int), rows[:, 5])


@pytest.mark.parametrize("name", ["orig_reasonable", "new_reasonable", "new_heavy", "new_all"])
def test_caltechs_matching_and_curve(samples, name):
    """These files have the subset's ignore flags and the aspect ratio applied already."""
    folder, name = samples / "formats/metrics", f"caltech/gt_{name}.json.gz"
    expected = json.loads((folder / "expected.json").read_text())["caltech/dt_rpnbf.json.gz"]["results"][name]
    truth, found = (
        json.loads(gzip.decompress((folder / each).read_bytes()))
        for each in (name, "caltech/dt_rpnbf.json.gz")
    )
    found = [[box for box in boxes if box[3] >= expected["min_height"] / 1.25] for boxes in found]
    rules = replace(RULES["caltech"], subsets={"all": Subset()}, aspect_ratio=None, bounds=None)
    curve = subset_curves(dataset_of(truth), predictions_of(found), 0, rules)["all"]
    assert (curve.objects, curve.log_average(rules)) == (
        expected["n_gt"],
        pytest.approx(expected["mr2"], abs=1e-6),
    )
    assert curve.sampled(rules) == pytest.approx(expected["miss_rates"], abs=1e-6)


def test_crowdhumans_curve_sampled_the_caltech_way(samples):
    folder, name = samples / "formats/metrics", "crowdhuman_protocol/dets.odgt.gz"
    expected = json.loads((folder / "expected.json").read_text())[name]
    truth = read_dataset(folder / expected["gt"]).with_columns(width=[2048] * 487, height=[1024] * 487)
    curve = subset_curves(truth, read_results(folder / name, truth).predictions, 0, RULES["crowdhuman"])[
        "all"
    ]
    assert curve.log_average(Rules({})) == pytest.approx(
        expected["same_curve_sampled_the_caltech_way"], abs=1e-6
    )


def test_caltech_standardises_widths_and_ignores_the_border():
    truth = dataset_of([[[100, 100, 120, 100, 0], [2, 100, 41, 100, 0], [400, 100, 41, 100, 0]]])
    narrow = predictions_of([[[150, 100, 20, 100, 0.9]]])
    caltech, citypersons = (
        miss_rate_summary(truth, narrow, 0, rules) for rules in ("caltech", "citypersons")
    )
    assert (caltech["objects"]["reasonable"], caltech["reasonable"]) == (2, pytest.approx(0.5))
    assert (citypersons["objects"]["reasonable"], citypersons["reasonable"]) == (3, 1)


def naive_miss_rate(truth, found, heights, visibilities):
    def shared(a, b):
        return np.prod([max(min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i]), 0) for i in (0, 1)])

    outcomes, total = [], 0
    for objects, detections in zip(truth, found, strict=True):
        counts = [
            not o[4] and heights[0] <= o[3] <= heights[1] and visibilities[0] <= o[5] <= visibilities[1]
            for o in objects
        ]
        free = [index for index, flag in enumerate(counts) if flag]
        total += len(free)
        for d in sorted(detections, key=lambda d: -d[4]):
            if not heights[0] / 1.25 <= d[3] < heights[1] * 1.25:
                continue
            common = [shared(d, o) for o in objects]
            ious = [(common[i] / (d[2] * d[3] + objects[i][2] * objects[i][3] - common[i]), i) for i in free]
            if ious and max(ious)[0] >= 0.5:
                free.remove(max(ious)[1])
                outcomes.append((d[4], True))
            elif not any(
                area >= 0.5 * d[2] * d[3] for area, flag in zip(common, counts, strict=True) if not flag
            ):
                outcomes.append((d[4], False))
    if not total:
        return None
    curve, hits, false = [(0, 1)], 0, 0
    for _, hit in sorted(outcomes, key=lambda outcome: -outcome[0]):
        hits, false = hits + hit, false + (not hit)
        curve.append((false / len(truth), 1 - hits / total))
    points = np.logspace(-2, 0, 9).round(4)
    return np.prod([[miss for rate, miss in curve if rate <= point][-1] for point in points]) ** (1 / 9)


@given(st.integers(0, 10**6))
def test_the_default_rules_equal_their_naive_form(seed):
    """Coarse grids make ties of every kind."""
    random = np.random.default_rng(seed)

    def boxes(*extras):
        choices = [0, 10, 20, 60], [0, 10], [20, 30], [16, 40, 50, 60, 75, 80, 100], *extras
        return [[random.choice(each) for each in choices] for _ in range(random.integers(6))]

    truth = [boxes([0, 0, 0, 1], [0.1, 0.2, 0.65, 1, 1]) for _ in range(12)]
    found = [boxes([0.3, 0.5, 0.7, 0.9]) for _ in range(12)]
    ours = miss_rate_summary(dataset_of(truth), predictions_of(found), 0)
    subsets = {
        "reasonable": ((50, 1e9), (0.65, 1)),
        "small": ((50, 75), (0.65, 1)),
        "heavy": ((50, 1e9), (0.2, 0.65)),
        "all": ((20, 1e9), (0.2, 1)),
    }
    for name, ranges in subsets.items():
        assert ours[name] == pytest.approx(naive_miss_rate(truth, found, *ranges))
