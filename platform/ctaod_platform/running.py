"""Running planned studies: build what the store lacks, run the trials, write the reports, tell MLflow."""

from collections.abc import Callable, Sequence
from functools import partial

from ctaod_core.errors import InputError
from ctaod_dashboards.view import StudyView
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import note
from ctaod_platform.stages.trials import Trial
from ctaod_platform.study import Study, Summary
from ctaod_platform.summaries import SummaryWriter
from ctaod_platform.tracking.tracker import Tracker


def run_studies(
    studies: Sequence[Study], cluster: Cluster, on_start: Callable[[], None] = lambda: None
) -> list[tuple[Summary, StudyView]]:
    store, writers, results = studies[0].plan.store, [SummaryWriter(study) for study in studies], []
    on_start()
    with Tracker(store, cluster.claims) as tracker:
        for study, writer in zip(studies, writers, strict=True):
            data = "synthetic" if study.plan.synthetic else "real"
            note(
                f"{study.plan.spec.name}: {study.trial_count} trial(s) on {data} data, stored in "
                f"{store.uri()}"
            )
            tracker.follow(writer.summary(running=True))
            study.search.on_result = partial(_pass_on, study, writer, tracker)
        if any(map(_has_work, studies)):
            # Imported here: a study that is already finished needs neither Ray Train nor Ray Tune.
            from ctaod_platform.computing import compute

            try:
                compute(studies, cluster)
            except InputError as error:
                for writer in writers:
                    writer.write_failure(str(error))
                raise
        for writer in writers:
            results.append(writer.write_report())
            tracker.follow(results[-1][0])
            note(f"Report: {results[-1][0]['report']}")
    note(f"To compare the runs in MLflow: ctaod ui --store {store.uri()}\n")
    return results


def _has_work(study: Study) -> bool:
    """A finished trial needs its statistics too, to be exported."""
    return bool(study.search.peek() or study.plan.missing_trainings() or study.plan.missing_statistics())


def _pass_on(study: Study, writer: SummaryWriter, tracker: Tracker, trial: Trial) -> None:
    tracker.add(study.id, study.search.row(trial))
    if trial.id not in study.search.cached:
        writer.write_progress()
