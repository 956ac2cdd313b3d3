"""Running a planned study: build what the store lacks, run the trials, write the report."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from ctaod_dashboards.collapse import warnings_of
from ctaod_dashboards.figure_data import figure_tables
from ctaod_dashboards.report import SYNTHETIC_NOTE, headline, render_report
from ctaod_dashboards.tables import table
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import note
from ctaod_platform.search import Search
from ctaod_platform.stages.trials import Trial, result_file, steps_file
from ctaod_platform.staging import Stages
from ctaod_platform.tracking import Tracker

Summary = dict[str, Any]


class Presentation(NamedTuple):
    """How a kind of study is shown, from its summary."""

    report: Callable[[Summary], str]
    figures: Callable[[Summary, Callable[[str], pa.Table]], Iterable[tuple[str, pa.Table]]]
    headline: Callable[
        [Summary], tuple[dict[str, float], dict[str, str]]
    ]  # the parent run's metrics and tags


_ADAPTATION = Presentation(render_report, figure_tables, headline)


@dataclass(frozen=True)
class Study:
    job: str
    id: str
    plan: Stages
    search: Search
    known_trials: list[Trial]  # those that depend on no result
    expected_streams: list[str]  # of each trial that it will run, if none is pruned
    conclude: Callable[[Search], Summary]  # the job's own part of the summary
    validation: Sequence[str] = ()
    presentation: Presentation = _ADAPTATION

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


def run_studies(studies: Sequence[Study], cluster: Cluster) -> list[tuple[Summary, str]]:
    """Each one's summary and report, both of which the store keeps."""
    with ExitStack() as stack:
        trackers = [stack.enter_context(_tracker(study)) for study in studies]
        if any(study.search.peek() or study.plan.missing_trainings() for study in studies):
            # Imported here: a study that is already finished needs neither Ray Train nor Ray Tune.
            from ctaod_platform.computing import compute

            compute(studies, cluster)
        results = [_conclude(study, tracker) for study, tracker in zip(studies, trackers, strict=True)]
    for summary, _ in results:
        note(f"Report: {summary['report']}")
    note(f"To compare the runs in MLflow: ctaod ui --store {studies[0].plan.store.uri()}\n")
    return results


def _tracker(study: Study) -> Tracker:
    plan, store, streams = study.plan, study.plan.store, _described_streams(study)
    tags = {"job": study.job, "data": "synthetic" if plan.synthetic else "real"}
    note(f"{plan.spec.name}: {study.trial_count} trial(s) on {tags['data']} data, stored in {store.uri()}")
    tracker = Tracker(store, plan.spec.name, study.id, dict(_flattened(plan.spec.plain())), tags)

    def track(trial: Trial) -> None:
        own = {name: str(value) for name, value in streams[trial.stream].items() if name != "name"}
        tracker.log_trial(study.search.row(trial), partial(trial.curves, store), own)

    study.search.on_result = track
    return tracker


def _conclude(study: Study, tracker: Tracker) -> tuple[Summary, str]:
    store, trials = study.plan.store, study.search.trials.values()
    models = {
        trial.model.key: trial.model for trial in trials if not trial.model.given and not trial.owns_model
    }
    for key, model in models.items():
        if model.is_in(store):
            tracker.log_training(
                model.curves(store, "train" if len(models) == 1 else f"train/{model.name}-{key[:6]}")
            )
    summary, report = summarise(study)
    for trial in summary["trials"]:
        tracker.log_warnings(trial["id"], trial["warnings"])
    metrics, tags = study.presentation.headline(summary)
    tracker.log_outcome(report, metrics, {**tags, "selection": summary.get("selection", "fixed")})
    return summary, report


def summarise(study: Study) -> tuple[Summary, str]:
    """Writes the summary, the report and the figures' data of a study whose search is done."""
    plan, search, store, folder = study.plan, study.search, study.plan.store, f"studies/{study.id}"
    trials = [search.row(trial) for trial in search.trials.values()]
    direct = [trial for trial in trials if trial["params"].get("method") == "direct"]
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
    report = study.presentation.report(summary)
    store.write_json(f"{folder}/summary.json", summary)
    store.write(f"{folder}/report.md", report.encode())
    for name, data in study.presentation.figures(
        summary, lambda trial_id: store.read_table(steps_file(trial_id))
    ):
        store.write_csv(f"{folder}/{name}", data)
    return summary, report


def _described_streams(study: Study) -> dict[str, dict[str, Any]]:
    return {
        name: {**study.plan.describe(name), "role": "validation" if name in study.validation else "reported"}
        for name in study.plan.streams
    }


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under the dotted keys that `--set` takes."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and not key.endswith("class_map"):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}".lstrip("."))
    elif value not in (None, {}):
        yield key, value
