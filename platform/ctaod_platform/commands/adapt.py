"""`ctaod adapt`: one method over one stream, without Ray. It caches shards and statistics in the store."""

import argparse
import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from ctaod_core.adaptation.methods import METHODS
from ctaod_core.data.annotated_video import write_annotated
from ctaod_core.data.files import reading
from ctaod_core.data.results import results_entries
from ctaod_core.errors import InputError, unknown_name
from ctaod_core.runtime import DeviceName, Runtime
from ctaod_core.settings import Seed, Settings, parse_settings
from ctaod_dashboards.tables import domain_table, percent
from ctaod_platform.commands import Outcome
from ctaod_platform.config import apply_overrides
from ctaod_platform.console import note, progress
from ctaod_platform.plan import Plan, split_settings
from ctaod_platform.specs import DatasetSpec, RunSettings, Severity
from ctaod_platform.stages.measurement import Measurement
from ctaod_platform.stages.shards import Shard
from ctaod_platform.stages.streams import Stream
from ctaod_platform.store import Store
from ctaod_platform.study_specs import StudySpec


class AdaptOptions(Settings):
    """What `--set` takes besides the method's and the run's settings."""

    device: DeviceName = "auto"
    compile: bool | None = None
    seed: Seed = 0
    severity: Severity = 5
    rounds: int = 1
    shuffle: bool = False
    gradual: bool = False
    classes: tuple[str, ...] | None = None
    video: bool | None = None  # by default, where the target has no labels
    drawn_score: float = Field(0.5, ge=0, le=1)
    source: dict[str, Any] | None = None  # further settings of each dataset, such as `class_map`
    target: dict[str, Any] | None = None


def execute(arguments: argparse.Namespace) -> Outcome:
    values = apply_overrides(
        {} if arguments.short_side is None else {"short_side": arguments.short_side}, arguments.set
    )
    kind = METHODS[arguments.method].settings_type
    known = kind.model_fields | RunSettings.model_fields | AdaptOptions.model_fields
    for name in values.keys() - known.keys():
        raise InputError(f"--set: with --method {arguments.method}, {unknown_name('setting', name, known)}")
    options = parse_settings(AdaptOptions, AdaptOptions.known(values), "--set")
    split_settings(arguments.method, RunSettings(), values, "")
    device: DeviceName = "cuda" if Runtime.select(options.device).device.type == "cuda" else "cpu"

    sources = []
    if METHODS[arguments.method].statistics_kind:
        if not arguments.source:
            raise InputError(
                f"--method {arguments.method} needs --source: a sample of the detector's training data"
            )
        sources = [
            parse_settings(DatasetSpec, {"path": arguments.source, **(options.source or {})}, "source")
        ]
    target = parse_settings(
        DatasetSpec, {"path": arguments.target, "limit": arguments.limit, **(options.target or {})}, "target"
    )
    shape = options.model_dump(include={"severity", "rounds", "shuffle", "gradual"})
    study = {
        "name": "adapt",
        "data_root": ".",
        "detector": {"weights": arguments.detector, "classes": options.classes},
        "streams": [{"name": "target", "dataset": target, "domains": arguments.domains, **shape}],
        "source": sources,
        "resources": {"compile": options.compile},
    }
    store = Store(arguments.store)
    spec = parse_settings(StudySpec, study, "")
    if any(domain.dataset for domain in spec.streams[0].domains):
        raise InputError(f"--domains {arguments.domains} has its own images, not --target's; run it in a job")
    plan = Plan(spec, store, device)
    (trial,) = plan.trials(arguments.method, values, seeds=[options.seed])

    stream, found = plan.streams[trial.stream], {}
    videos = _prepare_output(arguments, stream, options.video)
    _build_shards(plan.missing_shards(), store)
    for statistics in plan.missing_statistics():
        with progress("Source statistics", len(statistics.sample), "images") as bar:
            statistics.build(store, bar.update)
    measurement = Measurement(trial, stream, store)
    with progress(arguments.method, stream.images, "images") as bar:
        for position, domain in measurement.run(bar.update):
            if arguments.output:
                entries = results_entries(stream.domains[position].dataset, domain.predictions)
                with reading(path := arguments.output / f"{domain.name}.json"):
                    path.write_text(json.dumps(entries))
                if position in videos:
                    found[position] = domain.predictions
    result = measurement.result()
    for position, predictions in found.items():  # afterwards, so that encoding is not in the peak memory
        segment = next(iter(stream.segments(store, position)))
        write_annotated(videos[position], segment, predictions, options.drawn_score)

    metrics, run = result["metrics"], result["run"]
    steps, done = measurement.steps(), f"{metrics['backward_steps']} updates in"
    if "adapting" in steps.column_names:  # such a method takes no gradient steps
        done = f"corrected {sum(steps['adapting'].to_pylist()):.0f} of"
    text = (
        f"{domain_table(result['domains']).markdown()}\n\n"
        f"{arguments.method}: mAP {percent(metrics['mAP'])}, "
        f"{done} {metrics['forward_steps']} batches, "
        f"{metrics['fps']:.1f} FPS, peak memory {metrics['peak_memory_mb']:.0f} MB "
        f"({run['hardware']}, {run['precision']})\n"
    )
    if arguments.output:
        text += f"The detections{' and the annotated video' if videos else ''} are in {arguments.output}\n"
    about = {"params": trial.params(), "run": run, "unmatched_classes": plan.datasets.unmatched}
    return Outcome({**metrics, "domains": result["domains"], **about}, text)


def _prepare_output(arguments: argparse.Namespace, stream: Stream, wanted: bool | None) -> dict[int, Path]:
    """Where the annotated videos go, by their domain's position."""
    is_labelled = stream.domains[0].dataset.labelled
    if not arguments.output:
        if wanted or not is_labelled:
            note("Add --output FOLDER to keep the detections and an annotated video")
        return {}
    with reading(arguments.output):
        arguments.output.mkdir(parents=True, exist_ok=True)
    domains = stream.domains if (not is_labelled if wanted is None else wanted) else ()
    videos = {position: arguments.output / f"{domain.name}.mp4" for position, domain in enumerate(domains)}
    read = [stream.domains[0].dataset.value("path", 0), arguments.source]
    for path in (Path(each).expanduser() for each in read if each):
        if path.exists() and any(video.exists() and video.samefile(path) for video in videos.values()):
            raise InputError(f"{path}: the annotated video would replace it; choose another --output")
    return videos


def _build_shards(shards: Sequence[Shard], store: Store) -> None:
    if not shards:
        return
    workers = min(len(shards), torch.get_num_threads())
    with (
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
        progress("Corrupting images", sum(len(shard.images) for shard in shards), "images") as bar,
    ):
        for shard, _ in zip(shards, pool.map(Shard.build, shards, [store] * len(shards)), strict=True):
            bar.update(len(shard.images))
