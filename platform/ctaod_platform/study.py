"""Running a planned study: build what the store lacks, run the trials, write the report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctaod_dashboards.collapse import warnings_of
from ctaod_dashboards.figure_data import figure_tables
from ctaod_dashboards.report import SYNTHETIC_NOTE, render_report
from ctaod_dashboards.tables import table
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import note
from ctaod_platform.plan import Plan
from ctaod_platform.search import Search
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.trials import Trial, result_file, steps_file
from ctaod_platform.tracking import Tracker

Summary = dict[str, Any]


def study_key(job: str, plan: Plan, *settings: Any) -> str:
    streams = {
        name: (plan.streams[name].key, setup.model.key, setup.run.plain())
        for name, setup in plan.setups.items()
    }
    return stage_key("study", job, plan.spec.name, streams, sorted(plan.statistics), plan.device, *settings)


@dataclass(frozen=True)
class Study:
    job: str
    id: str
    plan: Plan
    search: Search
    known_trials: list[Trial]  # those that depend on no result
    expected_streams: list[str]  # of each trial that it will run, if none is pruned
    conclude: Callable[[Search], Summary]  # the job's own part of the summary
    validation: Sequence[str] = ()

    @property
    def trial_count(self) -> int:
        return len(self.expected_streams)


def describe_study(study: Study, cluster: Cluster) -> tuple[Summary, str]:
    """What a run would do, as JSON and as text."""
    plan, store = study.plan, study.plan.store
    cached = {trial.id for trial in study.known_trials if store.exists(result_file(trial.id))}
    counts = {
        "corrupted shards": (len(plan.shards), len(plan.missing_shards())),
        "source models": (len(plan.trainings), len(plan.missing_trainings())),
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
    params, streams = dict(_flattened(plan.spec.plain())), _described_streams(study)
    tags = {"job": study.job, "data": "synthetic" if plan.synthetic else "real"}
    note(f"{plan.spec.name}: {study.trial_count} trial(s) on {tags['data']} data, stored in {store.uri()}")
    with Tracker(store, plan.spec.name, study.id, params, tags) as tracker:

        def track(trial: Trial) -> None:
            own = {name: str(value) for name, value in streams[trial.stream].items() if name != "name"}
            tracker.log_trial(search.row(trial), steps_file(trial.id), own)

        search.on_result = track
        if search.peek() or plan.missing_trainings():
            _compute(study, cluster)
        for key, training in plan.trainings.items():
            prefix = "train" if len(plan.trainings) == 1 else f"train/{training.model.name}-{key[:6]}"
            tracker.log_training(prefix, store.read_json(training.model.curve_file))
        summary, report = summarise(study)
        for trial in summary["trials"]:
            tracker.log_warnings(trial["id"], trial["warnings"])
        choice = summary.get("recommended") or {}
        chosen = {f"recommended.{name}": str(value) for name, value in choice.get("varied", {}).items()}
        tracker.log_outcome(
            report,
            {f"recommended/{name}": choice[name] for name in ("mAP", "fps", "update_share") if choice},
            {**chosen, "selection": summary.get("selection", "fixed")},
        )
    note(f"Report: {summary['report']}\nTo compare the runs in MLflow: ctaod ui --store {store.uri()}\n")
    return summary, report


def summarise(study: Study) -> tuple[Summary, str]:
    """Writes the summary, the report and the figures' data of a study whose search is done."""
    plan, search, store, folder = study.plan, study.search, study.plan.store, f"studies/{study.id}"
    trials = [search.row(trial) for trial in search.trials.values()]
    direct = [trial for trial in trials if trial["params"]["method"] == "direct"]
    summary = {
        "name": plan.spec.name,
        "job": study.job,
        "id": study.id,
        "synthetic": plan.synthetic,
        "report": store.uri(f"{folder}/report.md"),
        "config": plan.spec.plain(),
        "unmatched_classes": plan.datasets.unmatched,
        "streams": list(_described_streams(study).values()),
        "trials": [{**trial, "warnings": warnings_of(trial, direct)} for trial in trials],
        **study.conclude(search),
    }
    report = render_report(summary)
    store.write_json(f"{folder}/summary.json", summary)
    store.write(f"{folder}/report.md", report.encode())
    for name, data in figure_tables(trials, lambda trial_id: store.read_table(steps_file(trial_id))):
        store.write_csv(f"{folder}/{name}", data)
    return summary, report


def _described_streams(study: Study) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "name": name,
            "role": "validation" if name in study.validation else "reported",
            "backbone": study.plan.setups[name].model.backbone,
            **stream.description(),
        }
        for name, stream in study.plan.streams.items()
    }


def _compute(study: Study, cluster: Cluster) -> None:
    # Imported here: a study that is already finished needs neither Ray Train nor Ray Tune.
    from ctaod_platform.cluster.tasks import build_shards, build_statistics
    from ctaod_platform.cluster.training import train_model
    from ctaod_platform.cluster.tuning import run_search

    plan, store = study.plan, study.plan.store
    cluster.start()
    if shards := plan.missing_shards():
        build_shards(shards, store)
    for training in plan.missing_trainings():
        train_model(training, store, cluster)
    if statistics := plan.missing_statistics():
        build_statistics(statistics, store, cluster)
    if study.search.peek():
        images = sum(plan.streams[name].images for name in study.expected_streams)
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
