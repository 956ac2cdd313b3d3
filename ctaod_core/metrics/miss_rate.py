"""The log-average miss rate over 0.01 to 1 false positives per image, under four benchmarks' rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaod_core.data.dataset import ANY_CLASS, Dataset, Objects
from ctaod_core.errors import InputError
from ctaod_core.metrics.overlap import overlaps
from ctaod_core.metrics.predictions import Predictions

SUBSET_NAMES = ("reasonable", "small", "heavy", "all")
_HEIGHT_MARGIN = 1.25
_CALTECH_SIZE = (640, 480)
EXACT_POINTS = 10 ** np.linspace(-2, 0, 9)  # false positives per image, at which the miss rate is sampled
_ROUNDING = 9  # decimals: a height that went from xywh to xyxy and back must not fall off a range's end


class Subset(NamedTuple):
    """Closed ranges."""

    height: tuple[float, float] = (0, inf)
    visibility: tuple[float, float] = (-inf, inf)
    max_truncation: float = inf


@dataclass(frozen=True)
class Rules:
    subsets: Mapping[str, Subset]
    rounded_points: bool = False  # sample at false-positive rates with four decimals
    sample_after: bool = False  # at the first point at or past each rate, not the last one up to it
    max_detections: float = inf  # per image
    aspect_ratio: float | None = None  # counted objects and detections get this width over height
    bounds: tuple[float, float, float, float] | None = None  # objects that leave this box are ignored
    clips: bool = False  # all boxes to the image
    strict_overlap: bool = False  # over 0.5, not at least
    strict_height: bool = False  # a detection of exactly the lowest height is dropped too
    individuals_by_iou: bool = False  # only regions absorb by the share of the detection that they cover
    floor: float = 0.0  # of a miss rate, before its logarithm


# Table 4 of the domain-generalization paper, which are CityPersons' own.
_PAPER_SUBSETS = {
    "reasonable": Subset((50, inf), (0.65, inf)),
    "small": Subset((50, 75), (0.65, inf)),
    "heavy": Subset((50, inf), (0.2, 0.65)),
    "all": Subset((20, inf), (0.2, inf)),
}
_ECP_SUBSETS = {
    "reasonable": Subset((40, inf), (0.6, inf), 0.4),
    "small": Subset((30, 60), (0.6, inf), 0.4),
    "heavy": Subset((40, inf), (0.2, 0.6), 0.8),  # the benchmark calls it "occluded"
    "all": Subset((20, inf), (0.2, inf), 0.8),
}
RULES = {
    "citypersons": Rules(_PAPER_SUBSETS, rounded_points=True, max_detections=1000),
    "caltech": Rules(_PAPER_SUBSETS, aspect_ratio=0.41, bounds=(5, 5, 635, 475)),
    "crowdhuman": Rules(
        {"all": Subset()}, rounded_points=True, sample_after=True, clips=True, strict_overlap=True
    ),
    "ecp": Rules(_ECP_SUBSETS, clips=True, strict_height=True, individuals_by_iou=True, floor=1e-10),
}


class Curve(NamedTuple):
    """One point for each detection that counts, best first."""

    hits: NDArray[np.bool_]
    objects: int
    images: int

    def sampled(self, rules: Rules) -> NDArray[np.float64]:
        """The nine miss rates."""
        points = EXACT_POINTS.round(4) if rules.rounded_points else EXACT_POINTS
        false_rate = (~self.hits).cumsum() / self.images
        # Before the first point nothing is found. CityPersons' script takes the last point there, wrongly.
        miss_rate = np.append(1, 1 - self.hits.cumsum() / self.objects)
        if rules.sample_after:
            return miss_rate[np.minimum(np.searchsorted(false_rate, points) + 1, len(self.hits))]
        return miss_rate[np.searchsorted(false_rate, points, side="right")]

    def log_average(self, rules: Rules) -> float:
        return float(np.maximum(self.sampled(rules), rules.floor).prod() ** (1 / len(EXACT_POINTS)))

    def trapezoid_precision(self) -> float:
        """AP50 as CrowdHuman's evaluator integrates it."""
        found = self.hits.cumsum()
        return float(np.trapezoid(found / np.arange(1, len(found) + 1), found / self.objects))


def miss_rate_summary(
    dataset: Dataset, predictions: Predictions, label: int, rules: str = "citypersons"
) -> dict[str, Any]:
    """For one class: each subset's miss rate, None if it is empty or the rules lack it, and the details."""
    chosen = RULES[rules]
    curves = subset_curves(dataset, predictions, label, chosen)
    defined = {name: curve for name, curve in curves.items() if curve.objects}
    summary: dict[str, Any] = {
        name: defined[name].log_average(chosen) if name in defined else None for name in SUBSET_NAMES
    }
    if rules == "crowdhuman":
        summary["AP50"] = defined["all"].trapezoid_precision() if defined else None
    summary["objects"] = {name: curve.objects for name, curve in curves.items()}
    summary["miss_rates"] = {name: curve.sampled(chosen).tolist() for name, curve in defined.items()}
    return summary


def subset_curves(dataset: Dataset, predictions: Predictions, label: int, rules: Rules) -> dict[str, Curve]:
    objects = dataset.truth.select(np.isin(dataset.truth.label, [label, ANY_CLASS]))
    ranked = predictions.select(predictions.label == label).best_first()
    by_image = np.argsort(ranked.image, kind="stable")
    place = np.arange(len(by_image)) - np.searchsorted(ranked.image[by_image], ranked.image[by_image])
    ranked = ranked.select(np.sort(by_image[place < rules.max_detections]))
    if rules.clips:
        objects = objects._replace(xyxy=_clipped(objects.xyxy, objects.image, dataset))
        ranked = ranked._replace(xyxy=_clipped(ranked.xyxy, ranked.image, dataset))
    if rules.bounds:
        # Images of a known size keep the margins that the bounds leave in Caltech's.
        growth = np.nan_to_num(_sizes(dataset) - _CALTECH_SIZE)[objects.image]
        inside = (objects.xyxy[:, :2] >= rules.bounds[:2]).all(1)
        inside &= (objects.xyxy[:, 2:] <= rules.bounds[2:] + growth).all(1)
        objects = objects._replace(ignore=objects.ignore | ~inside)
    return {
        name: _curve(objects, ranked, len(dataset), subset, rules) for name, subset in rules.subsets.items()
    }


def _curve(objects: Objects, ranked: Predictions, images: int, subset: Subset, rules: Rules) -> Curve:
    (lowest, highest), visibility = subset.height, objects.visibility.round(_ROUNDING)
    counted = ~objects.ignore & (objects.truncation < subset.max_truncation)
    counted &= (lowest <= _heights(objects.xyxy)) & (_heights(objects.xyxy) <= highest)
    counted &= (subset.visibility[0] <= visibility) & (visibility <= subset.visibility[1])
    heights, least = _heights(ranked.xyxy), lowest / _HEIGHT_MARGIN
    ranked = ranked.select(
        (heights > least if rules.strict_height else heights >= least) & (heights < highest * _HEIGHT_MARGIN)
    )
    truth, found = objects.xyxy, ranked.xyxy
    if rules.aspect_ratio:
        truth = np.where(counted[:, None], _standardised(truth, rules.aspect_ratio), truth)
        found = _standardised(found, rules.aspect_ratio)

    pairs = overlaps(found, ranked.image, truth, objects.image)
    by_share = ~counted[pairs.second] & (objects.crowd[pairs.second] | (not rules.individuals_by_iou))
    overlap = np.where(by_share, pairs.share, pairs.iou)
    close = overlap > 0.5 if rules.strict_overlap else overlap >= 0.5
    hits, absorbed = np.zeros((2, len(found)), bool)
    absorbed[pairs.first[close & ~counted[pairs.second]]] = True

    # Each detection in turn takes its best free object. Of a tie, the later; with strict overlap, the first.
    options = np.flatnonzero(close & counted[pairs.second])
    tie = pairs.second[options] * (1 if rules.strict_overlap else -1)
    options = options[np.lexsort((tie, -overlap[options], pairs.first[options]))]
    taken = np.zeros(len(truth), bool)
    for detection, target in zip(pairs.first[options].tolist(), pairs.second[options].tolist(), strict=True):
        if not (hits[detection] or taken[target]):
            hits[detection] = taken[target] = True
    return Curve(hits[hits | ~absorbed], int(counted.sum()), images)


def _heights(xyxy: NDArray[Any]) -> NDArray[np.float64]:
    return (xyxy[:, 3].astype(np.float64) - xyxy[:, 1]).round(_ROUNDING)


def _standardised(xyxy: NDArray[Any], aspect_ratio: float) -> NDArray[np.float64]:
    centre, half = (xyxy[:, 0] + xyxy[:, 2]) / 2, aspect_ratio * (xyxy[:, 3] - xyxy[:, 1]) / 2
    return np.column_stack([centre - half, xyxy[:, 1], centre + half, xyxy[:, 3]])


def _sizes(dataset: Dataset) -> NDArray[np.float64]:
    """Each image's width and height; NaN where unknown."""
    return np.column_stack([dataset.table[side].to_numpy() for side in ("width", "height")]).astype(float)


def _clipped(xyxy: NDArray[Any], image: NDArray[np.int64], dataset: Dataset) -> NDArray[np.float64]:
    sizes = np.tile(_sizes(dataset), 2)[image]
    if np.isnan(sizes).any():
        raise InputError(
            f"{dataset.name}: these rules clip boxes to the image, whose size is unknown; add the images"
        )
    return np.clip(xyxy, 0, sizes)
