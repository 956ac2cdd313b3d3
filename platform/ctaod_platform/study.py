"""Running a planned study: build what the store lacks, run the trials, write the report."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ctaod_dashboards.report import SYNTHETIC_NOTE, render_report
from ctaod_dashboards.tables import table
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import note
from ctaod_platform.plan import Plan
from ctaod_platform.search import Search
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.trials import Result, Trial, result_file, steps_file
from ctaod_platform.tracking import Tracker

Summary = dict[str, Any]


def study_key(job: str, plan: Plan, *settings: Any) -> str:
    streams = {name: stream.key for name, stream in plan.streams.items()}
    shared = (
        plan.spec.name,
        plan.model.key,
        streams,
        sorted(plan.statistics),
        plan.spec.run.plain(),
        plan.device,
    )
    return stage_key("study", job, *shared, *settings)


@dataclass(frozen=True)
class Study:
    job: str
    id: str
    plan: Plan
    search: Search
    known_trials: list[Trial]  # all of them, unless a sampler proposes more
    trial_count: int
    conclude: Callable[[list[dict[str, Any]]], Summary]  # the job's own part of the summary


def describe_study(study: Study, cluster: Cluster) -> tuple[Summary, str]:
    """What a run would do, as JSON and as text."""
    plan, store = study.plan, study.plan.store
    cached = {trial.id for trial in study.known_trials if store.exists(result_file(trial.id))}
    counts = {
        "corrupted shards": (len(plan.shards), len(plan.missing_shards())),
        "source model": (int(plan.training is not None), int(plan.missing_training() is not None)),
        "source statistics": (len(plan.statistics), len(plan.missing_statistics())),
        "trials": (study.trial_count, study.trial_count - len(cached)),
    }
    cpus, gpus = cluster.trial_resources()
    summary = {
        "name": plan.spec.name,
        "synthetic": plan.synthetic,
        "report": None,
        "stages": [
            {"stage": stage, "total": total, "to_build": left} for stage, (total, left) in counts.items()
        ],
        "resources": {
            "cpus_per_trial": cpus,
            "gpus_per_trial": gpus,
            "concurrent_trials": cluster.concurrent_trials(),
        },
        "trials": [
            {
                "id": trial.id,
                "params": trial.params(),
                "status": "cached" if trial.id in cached else "planned",
                "metrics": {},
            }
            for trial in study.known_trials
        ],
    }
    rows = [[stage, str(total), str(total - left), str(left)] for stage, (total, left) in counts.items()]
    lines = [
        f"{plan.spec.name} in {store.uri()}" + (f". {SYNTHETIC_NOTE}" if plan.synthetic else ""),
        table(["Stage", "Total", "Cached", "To build"], rows),
        f"A trial takes {cpus} CPU(s) and {gpus:g} GPU(s); {cluster.concurrent_trials()} run at a time.",
    ]
    return summary, "\n\n".join(lines) + "\n"


def run_study(study: Study, cluster: Cluster) -> tuple[Summary, str]:
    """The summary and the report, both of which the store keeps."""
    plan, search, store = study.plan, study.search, study.plan.store
    params = dict(_flattened(plan.spec.plain()))
    tags = {"job": study.job, "data": "synthetic" if plan.synthetic else "real"}
    note(f"{plan.spec.name}: {study.trial_count} trial(s) on {tags['data']} data, stored in {store.uri()}")
    with Tracker(store, plan.spec.name, study.id, params, tags) as tracker:

        def row(trial: Trial, result: Result) -> dict[str, Any]:
            status = "failed" if "error" in result else "finished"
            about = {"id": trial.id, "params": trial.params(), "varied": trial.varied, "status": status}
            return {"metrics": {}, **result, **about, "cached": trial.id in search.cached}

        def track(trial: Trial, result: Result) -> None:
            stream = plan.streams[trial.stream]
            own = {"data": "synthetic" if stream.synthetic else "real", **stream.description}
            tracker.log_trial(row(trial, result), steps_file(trial.id), own)

        search.on_result = track
        if search.peek() or plan.missing_training():
            _compute(study, cluster)
        if plan.training:
            tracker.log_training(store.read_json(plan.model.curve_file))

        trials = [row(trial, search.results[trial.id]) for trial in search.trials.values()]
        folder = f"studies/{study.id}"
        summary = {
            "name": plan.spec.name,
            "job": study.job,
            "id": study.id,
            "synthetic": plan.synthetic,
            "report": store.uri(f"{folder}/report.md"),
            "config": plan.spec.plain(),
            "unmatched_classes": plan.datasets.unmatched,
            "trials": trials,
            **study.conclude(trials),
        }
        report = render_report(summary)
        store.write_json(f"{folder}/summary.json", summary)
        store.write(f"{folder}/report.md", report.encode())
        choice = summary.get("recommended") or {}
        tracker.log_outcome(
            report,
            {f"recommended/{name}": choice[name] for name in ("mAP", "fps", "update_share") if choice},
            {f"recommended.{name}": str(choice[name]) for name in ("tau1", "tau2") if choice},
        )
    note(f"Report: {summary['report']}\nTo compare the runs in MLflow: ctaod ui --store {store.uri()}\n")
    return summary, report


def _compute(study: Study, cluster: Cluster) -> None:
    # Imported here: a study that is already finished needs neither Ray Train nor Ray Tune.
    from ctaod_platform.cluster.tasks import build_shards, build_statistics
    from ctaod_platform.cluster.training import train_model
    from ctaod_platform.cluster.tuning import run_search

    plan, store = study.plan, study.plan.store
    cluster.start()
    if shards := plan.missing_shards():
        build_shards(shards, store)
    if training := plan.missing_training():
        train_model(training, store, cluster)
    if statistics := plan.missing_statistics():
        build_statistics(statistics, store, cluster)
    if study.search.peek():
        images = (
            sum(stream.images for stream in plan.streams.values()) * study.trial_count // len(plan.streams)
        )
        run_search(study.search, plan.streams, images, store, cluster)


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under the dotted keys that `--set` takes."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and not key.endswith("class_map"):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}".lstrip("."))
    elif value not in (None, {}):
        yield key, value
