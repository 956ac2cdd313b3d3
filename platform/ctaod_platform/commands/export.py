"""`ctaod export`: a study's chosen trial as a bundle, which is also logged as an MLflow model."""

import argparse

from ctaod_core.errors import InputError, unknown_name
from ctaod_dashboards.choice import Budget
from ctaod_dashboards.records import Summary
from ctaod_dashboards.tradeoff import Trial, place_of, trial_label
from ctaod_dashboards.view import StudyView
from ctaod_platform.claims import Claims
from ctaod_platform.commands import Outcome
from ctaod_platform.commands.report import budget_of, study_named
from ctaod_platform.console import note
from ctaod_platform.exporting import export_trial
from ctaod_platform.failures import Unavailable
from ctaod_platform.records import StoreRecords, read_summary, require_studies
from ctaod_platform.store import Store
from ctaod_platform.tracking.mending import mended
from ctaod_platform.tracking.model import describe_as_model, log_bundle


def execute(arguments: argparse.Namespace) -> Outcome:
    known = require_studies(Store(arguments.store, read_only=True))
    store = Store(arguments.store)
    summary = read_summary(
        store, (study_named(arguments.study, known) if arguments.study else known[0])["id"]
    )
    if "parts" in summary:
        raise InputError(f"{summary['name']} has several studies; name one of: {', '.join(summary['parts'])}")
    trial = _chosen(summary, arguments.trial, budget_of(arguments), store)
    export_trial(trial, store, folder := arguments.output.expanduser().absolute())
    result, status = {"bundle": str(folder), "trial": trial["id"], "model": None}, 0
    try:
        with Claims(store) as claims, mended(store, summary["id"], claims) as (projection, _, _):
            describe_as_model(folder)
            result["model"] = log_bundle(folder, trial["id"], summary, projection, store)
    except Unavailable as error:
        note(f"The bundle is complete, but is not in MLflow: {error}")
        status = 1
    text = f"{trial_label(trial)} is in {folder}" + f", and in MLflow as {result['model']}" * (not status)
    return Outcome(result, f"{text}\n", status)


def _chosen(summary: Summary, wanted: str | None, budget: Budget, store: Store) -> Trial:
    finished = {trial["id"]: trial for trial in summary["trials"] if trial["status"] == "finished"}
    if wanted:
        if wanted.lower() not in finished:
            raise InputError(f"{summary['name']}: {unknown_name('finished trial', wanted, [*finished])}")
        return finished[wanted.lower()]
    view = StudyView(summary, StoreRecords(store), budget)
    if view.state:
        raise InputError(f"{summary['name']}: {view.state} Name a trial with --trial")
    # Streams and seeds that share a model and statistics give the same bundle, but for the seed.
    trials = [trial for answer in view.answers for trial in answer.trials]
    by_place = {place_of(trial): trial for trial in reversed(trials)}
    if len({str(trial.get("inputs")) for trial in by_place.values()}) > 1:
        choices = ", ".join(f"{trial['id']} for {place}" for place, trial in by_place.items())
        raise InputError(
            f"{summary['name']} has several detectors or sources; choose with --trial: {choices}"
        )
    return trials[0]
