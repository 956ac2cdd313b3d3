"""`ctaod inspect PATH`."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ctaod_core.data.contact_sheet import contact_sheet
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import reading
from ctaod_core.data.inspection import counts, present_rows, problems, spread
from ctaod_core.data.reading import read_all, read_dataset
from ctaod_core.errors import InputError
from ctaod_dashboards.tables import table
from ctaod_platform.commands import Outcome

IMAGES_OPENED = 1000  # of each split
_SHEET_IMAGES = 12
_PROBLEMS_SHOWN = 20


def execute(arguments: argparse.Namespace) -> Outcome:
    options = {"format": arguments.format, "images": arguments.images}
    datasets = (
        [read_dataset(arguments.path, split=arguments.split, **options)]
        if arguments.split
        else read_all(arguments.path, **options)
    )
    found = {
        "format": datasets[0].format,
        **counts(datasets),
        "labelled": datasets[0].labelled,
        "category_ids": {
            number: name for dataset in datasets for number, name in dataset.category_ids.items()
        },
        "splits": [
            {
                "path": each.name,
                "images": len(each),
                "boxes": len(each.objects.label),
                "ignored": int(each.objects.ignore.sum()),
            }
            for each in datasets
        ],
        "problems": [
            each
            for dataset in datasets
            for each in problems(dataset, None if arguments.all_images else IMAGES_OPENED)
        ],
    }
    text = _describe(found, opened_all=arguments.all_images or max(map(len, datasets)) <= IMAGES_OPENED)
    if arguments.sheet:
        _draw(datasets, arguments.sheet)
        text += f"\nContact sheet: {arguments.sheet}\n"
    return Outcome(found, text)


def _draw(datasets: Sequence[Dataset], path: Path) -> None:
    present = [(dataset, row) for dataset in datasets for row in present_rows(dataset)]
    if not present:
        raise InputError("--sheet: none of the images is here; name their folder with --images")
    if any(Path(dataset.value("path", row)) == path.absolute() for dataset, row in present):
        raise InputError(f"--sheet {path}: that is one of the dataset's images")
    sheet = contact_sheet([present[index] for index in spread(list(range(len(present))), _SHEET_IMAGES)])
    with reading(path):
        sheet.save(path)


def _describe(found: Mapping[str, Any], *, opened_all: bool) -> str:
    parts = [
        f"Format: {found['format']}. {found['images']:,} images"
        + ("" if found["labelled"] else ", without labels.")
    ]
    if found["labelled"]:
        parts[0] += (
            f" ({found['images_without_boxes']:,} without boxes), "
            f"{found['boxes']:,} boxes ({found['ignored']:,} ignored).\n"
            f"Per image: {found['objects_per_image']:.2f} objects, "
            f"{found['overlaps_per_image']:.2f} overlaps (pairs of objects with an IoU over 0.5)."
        )
    if len(found["splits"]) > 1:
        rows = [
            [split["path"], *(f"{split[key]:,}" for key in ("images", "boxes", "ignored"))]
            for split in found["splits"]
        ]
        parts.append(table(["Annotations", "Images", "Boxes", "Ignored"], rows))
    if found["classes"]:
        ids = {name: number for number, name in found["category_ids"].items()}
        parts.append(
            table(
                ["Class", "Id", "Boxes"],
                [[name, ids.get(name, "-"), f"{count:,}"] for name, count in found["classes"].items()],
            )
        )
    if attributes := found["attributes"]:
        lines = (
            f"{name}: " + ", ".join(f"{value} {count:,}" for value, count in own.items())
            for name, own in attributes.items()
        )
        parts.append("\n".join(lines))
    listed = [f"- {problem}" for problem in found["problems"][:_PROBLEMS_SHOWN]]
    if len(found["problems"]) > _PROBLEMS_SHOWN:
        listed.append(f"- and {len(found['problems']) - _PROBLEMS_SHOWN} more, which --json lists")
    parts.append("\n".join(["Problems:", *listed]) if listed else "No problems found.")
    if not opened_all:
        parts.append(
            f"At most {IMAGES_OPENED:,} images of each split were opened; --all-images opens every one."
        )
    return "\n\n".join(parts) + "\n"
