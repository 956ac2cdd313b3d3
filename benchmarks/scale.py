"""The platform at ten times its usual size, with a tiny untrained model on synthetic images.

python benchmarks/scale.py [--trials 1000] [--images 800000]
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from commands import ctaod
from ctaod_core.detectors.checkpoints import detector_bytes
from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings
from ctaod_core.runtime import Runtime
from ctaod_core.settings import parse_settings
from ctaod_platform.plan import Plan
from ctaod_platform.stages.sharing import News, run_together
from ctaod_platform.store import Store
from ctaod_platform.study_specs import StudySpec
from indexing import write_dataset

_DOMAIN_IMAGES = 5000
_RATES = (0.01, 0.02, 0.05, 0.1)
_MARKS = (0.1, 0.25, 0.5, 1)  # shares of the stream at which memory is read
_TINY = FasterRcnnSettings(
    backbone="resnet-mini", short_side=32, pyramid_channels=8, proposals=4, head_widths=(16,)
)


def study(folder: Path, stream: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": "scale",
        "data_root": str(folder),
        "detector": str(folder / "model.safetensors"),
        "source": {"scenes": {"images": 32, "split": "train"}},
        "streams": [{"name": "stream", "domains": ["clean"], **stream}],
    }


def many_trials(folder: Path, count: int) -> str:
    """They differ in more than their thresholds, so that none shares another's work."""
    config = study(folder, {"dataset": {"scenes": {"images": 4}}})
    factors = [1 + n / count for n in range(math.ceil(count / len(_RATES)))]
    search = {"gap_factor": factors, "loss_ema_rate": _RATES}
    (folder / "sweep.yaml").write_text(json.dumps(config | {"search": search, "validation": "oracle"}))
    command = ["run", "sweep_skip", "--config", folder / "sweep.yaml", "--store", folder / "store"]
    at_once = ctaod(*command, "--dry-run")[1]["resources"]["concurrent_trials"]
    seconds, summary = ctaod(*command)
    trials = summary["trials"]
    reporting, page = ctaod("report", "--store", folder / "store", "--output", folder / "report.html")
    own = sum(each["seconds"] + each["warmup_seconds"] for trial in trials for each in trial["domains"])
    return (
        f"{len(trials):,} trials, {at_once} at a time: {seconds:.0f} s from start to report. Beside its "
        "stream, "
        f"each took {(seconds * at_once - own) / len(trials):.2f} s. Run again: {ctaod(*command)[0]:.1f} s. "
        f"ctaod report: {reporting:.1f} s, {Path(page['report']).stat().st_size / 1e6:.1f} MB"
    )


def long_stream(folder: Path, images: int) -> str:
    """One trial with its writes to the store, as a worker runs it."""
    write_dataset(folder / "coco", _DOMAIN_IMAGES)
    dataset = {"path": "coco", "class_map": {"class 1": "person", "class 2": "car"}}
    config = study(folder, {"dataset": dataset, "rounds": math.ceil(images / _DOMAIN_IMAGES)})
    store, device = Store(str(folder / "store")), Runtime.select().device
    plan = Plan(parse_settings(StudySpec, config, ""), store, "cuda" if device.type == "cuda" else "cpu")
    trials = plan.trials("align-skip", {"batch_size": 100, "tau1": "inf", "tau2": "inf", "forced_period": 10})
    for statistics in plan.missing_statistics():
        statistics.build(store)
    stream, megabytes, started = plan.streams["stream"], {}, time.perf_counter()

    def watch(news: News) -> None:
        if news.images / stream.images in _MARKS:
            megabytes[news.images] = psutil.Process().memory_info().rss / 2**20

    run_together(trials, stream, store, watch)
    readings = ", ".join(f"{size:.0f} MB after {count:,}" for count, size in megabytes.items())
    return f"{stream.images:,} images: {time.perf_counter() - started:.0f} s. Resident memory: {readings}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--images", type=int, default=800_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        Path(scratch, "model.safetensors").write_bytes(detector_bytes(FasterRcnn(_TINY, ("car", "person"))))
        for measure, size in ((many_trials, options.trials), (long_stream, options.images)):
            if size:
                print(measure(Path(scratch), size), flush=True)
