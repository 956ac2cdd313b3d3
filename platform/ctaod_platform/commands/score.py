"""`ctaod score TRUTH DETECTIONS`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ctaod_core.data.class_maps import find_class, relabel, scored_classes
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.images import file_size
from ctaod_core.data.reading import read_dataset
from ctaod_core.data.results import Results, class_numbers, read_results
from ctaod_core.errors import InputError, unknown_name
from ctaod_core.metrics.coco import coco_summary, without_ignored_areas
from ctaod_core.metrics.miss_rate import RULES, SUBSET_NAMES, miss_rate_summary
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.metrics.voc import voc_summary
from ctaod_dashboards.tables import percent, table
from ctaod_platform.commands import Outcome
from ctaod_platform.console import note

_RULES = {"coco": ("coco", "wider-pedestrian"), "voc": ("voc",), "miss-rate": tuple(RULES)}
_NEXT_TO_NOTHING = 0.01


def execute(arguments: argparse.Namespace) -> Outcome:
    metric, rules = arguments.metric, (arguments.rules or _RULES[arguments.metric][0]).lower()
    if rules not in _RULES[metric]:
        raise unknown_name(f"rules for --metric {metric}:", rules, _RULES[metric])
    truth = read_dataset(
        arguments.truth, split=arguments.split, format=arguments.format, images=arguments.images
    )
    if not truth.labelled:
        raise InputError(f"{truth.name}: it has no labels to score against")
    if truth.unscaled:
        raise InputError(
            f"{truth.name}: its boxes are shares of missing images; name their folder with --images"
        )
    by_position = arguments.image_ids == "position"
    results = read_results(
        arguments.detections, truth, numbering=arguments.category_ids, by_position=by_position
    )
    if arguments.category_ids == "truth":
        _note_numbering(truth, results.numbers)
    truth, predictions, unmatched = _join(truth, results, arguments.class_map)

    scored = np.unique(truth.objects.label[~truth.objects.ignore]).tolist()
    if metric == "miss-rate":
        if RULES[rules].clips or RULES[rules].bounds:
            truth = _with_sizes(truth, results.sizes)
        scored = [_pedestrian_label(truth, arguments.class_name)]
        scores = miss_rate_summary(truth, predictions, scored[0], rules)
    elif metric == "voc":
        scores = voc_summary(truth, predictions)
    else:
        scores = coco_summary(
            *(without_ignored_areas(truth, predictions) if rules != "coco" else (truth, predictions))
        )
    absent = set(scored) - set(np.unique(predictions.label).tolist())
    undetected = [name for label, name in enumerate(truth.classes) if label in absent]
    _note_doubts(truth, predictions, scores, undetected)
    about = {
        "truth": truth.name,
        "format": truth.format,
        "metric": metric,
        "rules": rules,
        "images": len(truth),
        "detections": len(predictions.score),
        **unmatched,
        "classes_without_detections": undetected,
    }
    return Outcome({**scores, **about}, _describe(scores, about))


def _join(
    truth: Dataset, results: Results, class_map: str | None
) -> tuple[Dataset, Predictions, dict[str, list[str]]]:
    """Both in the detector's classes. Those of the truth that it lacks are reported, not scored as zero."""
    classes, predictions = results.classes, results.predictions
    own = scored_classes(truth)
    # A name from the file may be another spelling of a class that a number also stands for.
    same = [own[index] if (index := find_class(name, own)) >= 0 else name for name in classes]
    classes = list(dict.fromkeys(same))
    predictions = predictions._replace(
        label=np.array([classes.index(name) for name in same], np.int64)[predictions.label]
    )
    joined, unmatched = relabel(truth, classes, class_map)
    labels = set(joined.objects.label[~joined.objects.ignore].tolist())
    detected = np.unique(predictions.label).tolist()
    unused = [classes[label] for label in detected if label not in labels]
    if labels and detected and len(unused) == len(detected):
        raise InputError(
            f"no detection has a class of {truth.name}: they are {', '.join(unused[:8])}; "
            "say what the ids mean with --category-ids, or join the classes with --class-map"
        )
    if unmatched:
        note(f"The detector has no class for {', '.join(unmatched)}; those boxes are left out")
    if unused:
        note(f"The truth has no objects of {', '.join(unused)}; those detections do not count")
    return joined, predictions, {"unmatched_classes": unmatched, "classes_without_objects": unused}


def _note_numbering(truth: Dataset, numbers: Mapping[str, str]) -> None:
    """A COCO detector's first few ids are valid in most datasets, where they mean something else."""
    coco = class_numbers("coco91", truth)
    others = [
        f"{number} as {name}"
        for number, name in numbers.items()
        if find_class(coco.get(number, ""), [name]) < 0
    ]
    if others:
        note(f"Read the category ids {', '.join(others[:8])}; if they are COCO's, pass --category-ids")


def _note_doubts(
    truth: Dataset, predictions: Predictions, scores: Mapping[str, Any], undetected: list[str]
) -> None:
    if undetected:
        note(
            f"No detection is of {', '.join(undetected)}, so those objects count as missed; "
            "if the detector lacks a class, `drop` it with --class-map"
        )
    if 2 * (covered := len(np.unique(predictions.image))) < len(truth):
        note(
            f"Only {covered:,} of {len(truth):,} images have detections; the others' objects count as missed"
        )
    quality = scores.get("AP50") if scores.get("all") is None else 1 - scores["all"]
    if covered and quality is not None and quality < _NEXT_TO_NOTHING:
        note("Next to nothing matches: check the ids, and that a bbox is x, y, width and height in pixels")


def _pedestrian_label(truth: Dataset, name: str | None) -> int:
    label = find_class(name or "person", truth.classes)
    if label < 0 and (name or len(truth.classes) > 1):
        raise InputError(
            f"the miss rate is of one class; name one of {', '.join(truth.classes[:12])} with --class"
        )
    return max(label, 0)


def _with_sizes(truth: Dataset, known: Mapping[int, tuple[int, int]]) -> Dataset:
    """From the annotations, else from the detections' file, else from the images that are here."""
    sizes = []
    for row in range(len(truth)):
        size, path = truth.size(row), Path(truth.value("path", row))
        if None in size and row not in known and truth.value("member", row) is None and path.is_file():
            size = file_size(path)
        sizes.append(known.get(row, size) if None in size else size)
    heights, widths = zip(*sizes, strict=True)
    return truth.with_columns(height=heights, width=widths)


def _describe(scores: Mapping[str, Any], about: Mapping[str, Any]) -> str:
    heading = (
        "Truth: {truth} ({format})\n"
        "{detections:,} detections on {images:,} images, by the {rules} rules, in percent"
    ).format_map(about)
    if about["metric"] == "miss-rate":
        rows = [
            [name, f"{scores['objects'][name]:,}", percent(scores[name], 2)]
            for name in SUBSET_NAMES
            if name in scores["objects"]
        ]
        extra = f"\nAP50: {percent(scores['AP50'], 2)}\n" if "AP50" in scores else ""
        return f"{heading}\n\n{table(['Subset', 'Objects', 'Log-average miss rate'], rows)}\n{extra}"
    names = [name for name in scores if name != "classes"]
    lines = {
        **{name: own for name, own in scores["classes"].items() if own["AP50"] is not None},
        "all classes": scores,
    }
    rows = [[label, *(percent(own[name], 2) for name in names)] for label, own in lines.items()]
    return f"{heading}\n\n{table(['Class', *names], rows)}\n"
