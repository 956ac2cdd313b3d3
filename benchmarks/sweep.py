"""Times a 24-trial skip sweep from start to report, beside a plain Ray Tune script, and again when finished.

python benchmarks/sweep.py DETECTOR DATASET [--images 50] [--short-side 576]

It also reruns three of the trials alone, to check the FPS and memory that the sweep logged for them.
"""

import argparse
import json
import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from commands import ctaod, timed_run
from ctaod_core.adaptation.gap import in_domain_gap
from ctaod_core.adaptation.methods.align_skip import AlignSkipSettings
from ctaod_core.adaptation.statistics import SourceStatistics
from ctaod_core.data.class_maps import relabel
from ctaod_core.data.corruptions import corrupt
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.images import encode_losslessly, resized_size
from ctaod_core.data.indexing import index_dataset
from ctaod_core.data.reading import read_dataset
from ctaod_core.detectors.loading import load_detector
from ctaod_core.metrics.predictions import to_xywh
from ctaod_dashboards.tables import table
from plain_loop import Source

_GRID = {"tau1": ["1.1", "3", "10", "30", "100", "inf"], "tau2": ["1.05", "1.5", "4", "inf"]}
_CORRUPTIONS = ("gaussian_noise", "contrast", "pixelate")
_SOURCE_IMAGES = 100
_STORED_SCALE = 1.25  # of the files to the detector's input, as with BDD100K at a short side of 576
_MOST_MAP_GAP = 0.01


def write_coco(dataset: Dataset, folder: Path, split: str, short_side: int) -> None:
    """Both sides read these files. The val images also get a folder for each corruption."""
    images: list[Any] = []
    boxes: list[Any] = []
    for row in range(len(dataset)):
        height, width = resized_size(*dataset.size(row), round(_STORED_SCALE * short_side), 10**6)
        picture, name = dataset.image(row).resize((width, height), Image.Resampling.BICUBIC), f"{row:06}.png"
        files = {f"coco/{split}2017": encode_losslessly(picture)}
        files |= {each: corrupt(picture, name, each, 5, 0) for each in _CORRUPTIONS if split == "val"}
        for place, encoded in files.items():
            (folder / place).mkdir(parents=True, exist_ok=True)
            (folder / place / name).write_bytes(encoded)
        images.append({"id": row + 1, "file_name": name, "height": height, "width": width})
        own = dataset.objects_of(row)
        own = own.select(~own.ignore)
        for box, label in zip(to_xywh(own.xyxy * height / dataset.size(row)[0]), own.label, strict=True):
            about = {"bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": 0}
            boxes.append({"id": len(boxes) + 1, "image_id": row + 1, "category_id": int(label) + 1, **about})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(dataset.classes)]
    document = {"info": {}, "images": images, "annotations": boxes, "categories": categories}
    (folder / "coco/annotations").mkdir(exist_ok=True)
    (folder / f"coco/annotations/instances_{split}2017.json").write_text(json.dumps(document))


def our_command(options: argparse.Namespace, folder: Path) -> list[Any]:
    domains = [*({"name": name, "images": str(folder / name)} for name in _CORRUPTIONS), "clean"]
    config = {
        "data_root": str(folder),
        "detector": str(options.detector),
        "source": "coco",
        "streams": [{"name": "stream", "dataset": "coco", "domains": domains}],
        "run": {"short_side": options.short_side},
        "search": _GRID,
        "evenly_skip": [],
        "validation": "oracle",
    }
    (folder / "sweep.yaml").write_text(json.dumps(config))
    return ["run", "sweep_skip", "--config", folder / "sweep.yaml", "--store", folder / "store"]


def plain_sweep(options: argparse.Namespace, folder: Path, precision: str) -> tuple[float, list[Any]]:
    """It is given the source statistics that ours had to collect."""
    statistics = SourceStatistics.from_bytes(next((folder / "store/statistics").iterdir()).read_bytes())
    torch.save(tuple(Source.of(statistics)), folder / "precisions")
    config = {
        **_GRID,
        "folder": str(folder),
        "bf16": precision == "bf16",
        "detector": str(options.detector),
        "short_side": options.short_side,
        "domains": [*_CORRUPTIONS, "coco/val2017"],
        "gap": in_domain_gap(statistics.image_features, "calibrated", AlignSkipSettings(), 4),
    }
    (folder / "plain-config.json").write_text(json.dumps(config))
    seconds, _ = timed_run(Path(__file__).with_name("plain_sweep.py"), folder)
    return seconds, json.loads((folder / "plain.json").read_text())


def alone_rows(command: list[Any], trials: list[Any], folder: Path) -> list[list[str]]:
    """Of the trials that were handed most of their work, those with the least, middle and most updates."""
    shared = {
        trial["metrics"]["backward_steps"]: trial for trial in sorted(trials, key=lambda t: t["shared_steps"])
    }
    counts, rows = sorted(shared), []
    for trial in (shared[count] for count in sorted({counts[0], counts[len(counts) // 2], counts[-1]})):
        (folder / "store/trials" / trial["id"] / "result.json").unlink()
        (again,) = [each for each in ctaod(*command)[1]["trials"] if not each["cached"]]
        counted = f"{trial['metrics']['backward_steps']} updates, {trial['shared_steps']} batches shared"
        costs = (
            f"{each['metrics'][name]:.4g}" for name in ("fps", "peak_memory_mb") for each in (trial, again)
        )
        rows.append([counted, *costs, str(again["metrics"]["mAP"] == trial["metrics"]["mAP"])])
    return rows


def adapt_line(trials: list[Any], folder: Path) -> str:
    """`align` as the report's own command, which corrupts the images itself."""
    (trial,) = [each for each in trials if each["params"]["method"] == "align"]
    words = shlex.split(trial["command"].replace("YOUR_IMAGES", str(folder / "coco")))[1:]
    seconds, result = ctaod(
        *words, "--domains", ",".join([*_CORRUPTIONS, "clean"]), "--store", folder / "store"
    )
    speeds = f"{trial['metrics']['fps']:.3g} FPS in the job, {result['fps']:.3g} in ctaod adapt"
    return f"align: {speeds}, which took {seconds:.0f} s in all"


def compare(name: str, plain_seconds: float, plain: list[Any], seconds: float, trials: list[Any]) -> bool:
    ours = {tuple(float(trial["params"][tau]) for tau in _GRID): trial["metrics"] for trial in trials}
    pairs = [(ours[float(tau1), float(tau2)], score, updates) for tau1, tau2, score, updates in plain]
    gap = max(abs(own["mAP"] - score) for own, score, _ in pairs)
    updates = sum(own["backward_steps"] for own, _, _ in pairs), sum(each[2] for each in pairs)
    print(f"Plain script in {name}: {plain_seconds:.0f} s, {plain_seconds / seconds:.1f} times ours")
    print(
        f"  mAP within {100 * gap:.2f} points in {len(pairs)} trials; {updates[1]:.0f} updates to our "
        f"{updates[0]}",
        flush=True,
    )
    return len(pairs) == len(trials) and gap <= _MOST_MAP_GAP


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("detector", type=lambda path: Path(path).absolute(), help="a Faster R-CNN of ours")
    parser.add_argument("dataset", type=Path, help="with a train and a val split")
    parser.add_argument("--images", type=int, default=50, help="in each of four domains")
    parser.add_argument("--short-side", type=int, default=576)
    parser.add_argument("--baselines", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, classes = Path(scratch), load_detector(options.detector).classes
        for split, count in (("train", _SOURCE_IMAGES), ("val", options.images)):
            dataset = relabel(read_dataset(options.dataset, split=split), classes).dataset
            write_coco(
                index_dataset(replace(dataset, table=dataset.table[:count])),
                folder,
                split,
                options.short_side,
            )
        seconds, summary = ctaod(*(command := our_command(options, folder)))
        trials = [trial for trial in summary["trials"] if trial["params"]["method"] == "align-skip"]
        batches = sum(trial["metrics"]["forward_steps"] for trial in trials)
        warm_up = sum(trial["metrics"]["warmup_seconds"] for trial in trials) / len(trials)
        print(f"ctaod: {seconds:.0f} s, with two baselines more; warm-up {warm_up:.1f} s a trial")
        print(f"Shared: {sum(trial['shared_steps'] for trial in trials)} of {batches} batches")
        print(f"Finished, and run again: {ctaod(*command)[0]:.1f} s\n")
        header = ["Trial", "FPS logged", "alone", "Peak MB logged", "alone", "Same mAP"]
        print(table(header, alone_rows(command, trials, folder)), "\n", flush=True)
        print(adapt_line(summary["trials"], folder), flush=True)
        agreed = [
            compare(name, *plain_sweep(options, folder, name), seconds, trials) for name in options.baselines
        ]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
