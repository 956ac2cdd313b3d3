"""Running planned studies: build what the store lacks, run the trials, write the reports, tell MLflow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from ctaod_core.errors import InputError
from ctaod_dashboards.view import StudyView
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import note
from ctaod_platform.mlflow_views import saved_view
from ctaod_platform.stages.trials import Trial
from ctaod_platform.study import Study, Summary
from ctaod_platform.summaries import SummaryWriter, described_streams
from ctaod_platform.tracking import Tracker


def run_studies(
    studies: Sequence[Study], cluster: Cluster, on_start: Callable[[], None] = lambda: None
) -> list[tuple[Summary, StudyView]]:
    with ExitStack() as stack:
        writers = [SummaryWriter(study) for study in studies]
        on_start()
        trackers = [stack.enter_context(_tracker(*pair)) for pair in zip(studies, writers, strict=True)]
        if any(study.search.peek() or study.plan.missing_trainings() for study in studies):
            # Imported here: a study that is already finished needs neither Ray Train nor Ray Tune.
            from ctaod_platform.computing import compute

            try:
                compute(studies, cluster)
            except InputError as error:
                for writer in writers:
                    writer.write_failure(str(error))
                raise
        results = [_conclude(*each) for each in zip(studies, writers, trackers, strict=True)]
    for summary, _ in results:
        note(f"Report: {summary['report']}")
    note(f"To compare the runs in MLflow: ctaod ui --store {studies[0].plan.store.uri()}\n")
    return results


def _tracker(study: Study, writer: SummaryWriter) -> Tracker:
    plan, store, streams = study.plan, study.plan.store, described_streams(study)
    tags = {"job": study.job, "data": "synthetic" if plan.synthetic else "real"}
    note(f"{plan.spec.name}: {study.trial_count} trial(s) on {tags['data']} data, stored in {store.uri()}")
    tracker = Tracker(store, plan.spec.name, study.id, dict(_flattened(plan.spec.plain())), tags)

    varied = [
        *getattr(plan.spec, "search", ()),
        *(name for trial in study.known_trials for name in trial.varied),
    ]
    tracker.save_view(*saved_view(study.id, study.job, study.kind, varied))

    def track(trial: Trial) -> None:
        stream = {name: str(value) for name, value in streams[trial.stream].items()}
        tracker.log_trial(
            study.search.row(trial), partial(trial.curves, store), stream, plan.streams[trial.stream].key
        )
        if trial.id not in study.search.cached:
            writer.write_progress()

    study.search.on_result = track
    return tracker


def _conclude(study: Study, writer: SummaryWriter, tracker: Tracker) -> tuple[Summary, StudyView]:
    store, trials = study.plan.store, study.search.trials.values()
    models = {
        trial.model.key: trial.model for trial in trials if not trial.model.given and not trial.owns_model
    }
    for key, model in models.items():
        if model.is_in(store):
            tracker.log_training(
                model.curves(store, "train" if len(models) == 1 else f"train/{model.name}-{key[:6]}")
            )
    summary, view = writer.write_report()
    for trial in summary["trials"]:
        tracker.log_warnings(trial["id"], trial["warnings"])
    metrics, tags = view.headline()
    description = "\n\n".join(filter(None, [view.state, *(each.markdown() for each in view.answers)]))
    tracker.log_outcome(summary, description, metrics, {**tags, "selection": summary["selection"]})
    return summary, view


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under the dotted keys that `--set` takes."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and not key.endswith("class_map"):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}".lstrip("."))
    elif value not in (None, {}):
        yield key, value
