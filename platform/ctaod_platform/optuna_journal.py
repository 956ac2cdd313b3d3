"""A study's searched points as an Optuna journal, which optuna-dashboard opens."""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from ctaod_dashboards.records import Summary, stream_names
from ctaod_dashboards.tradeoff import Trial, place_of, setting_of

_MOST_CATEGORIES = 12  # more numbers than this are a range


def journal_of(summary: Summary) -> bytes:
    """One Optuna study for each role of stream, or each split. A point's values are means over its trials."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    is_split, validation = summary["kind"] == "splits", stream_names(summary, "validation")
    metrics = ["held_out_mAP", "mAP"] if is_split else ["mAP", "fps"]
    groups: dict[str, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in summary["trials"]:
        # A sweep's baselines have no place in its space.
        if trial["params"].get("method") == "align-skip" or summary["job"] != "sweep_skip":
            place = place_of(trial)
            part = place if is_split else "validation" if place in validation else "reported"
            groups[part][repr((setting_of(trial), trial["varied"]))].append(trial)
    with tempfile.TemporaryDirectory() as folder:
        storage = optuna.storages.JournalStorage(JournalFileBackend(str(path := Path(folder, "journal"))))
        for part, points in groups.items():
            name = f"{summary['name']} ({part})"
            study = optuna.create_study(
                storage=storage, study_name=name, directions=["maximize"] * len(metrics)
            )
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                study.set_metric_names(metrics)
            study.add_trials(_frozen(list(points.values()), metrics))
        return path.read_bytes()


def _frozen(points: Sequence[Sequence[Trial]], metrics: Sequence[str]) -> list[optuna.trial.FrozenTrial]:
    settings = [_parameters(trials[0]) for trials in points]
    names = dict.fromkeys(name for own in settings for name in own)
    spaces = {name: _distribution([own[name] for own in settings if name in own]) for name in names}
    frozen = []
    for trials, own in zip(points, settings, strict=True):
        statuses = {trial["status"] for trial in trials}
        state = (
            TrialState.FAIL
            if "failed" in statuses
            else TrialState.PRUNED
            if "pruned" in statuses
            else TrialState.COMPLETE
        )
        is_complete = state == TrialState.COMPLETE
        frozen.append(
            optuna.trial.create_trial(
                state=state,
                values=[fmean(trial["metrics"][name] for trial in trials) for name in metrics]
                if is_complete
                else None,
                params=own,
                distributions={name: spaces[name] for name in own},
                user_attrs={"trials": [trial["id"] for trial in trials]},
            )
        )
    return frozen


def _parameters(trial: Trial) -> dict[str, Any]:
    kind = "method" if "method" in trial["params"] else "objective"
    varied = {
        name: str(value) if isinstance(value, list | dict) else value
        for name, value in trial["varied"].items()
    }
    return {kind: trial["params"][kind], **varied}


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    distinct = list(dict.fromkeys(values))
    if len(distinct) <= _MOST_CATEGORIES or not all(isinstance(value, int | float) for value in distinct):
        return CategoricalDistribution(distinct)
    return FloatDistribution(min(distinct), max(distinct), log=0 < 10 * min(distinct) <= max(distinct))
