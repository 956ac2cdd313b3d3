"""The setting with the best mAP within a budget of speed or updates."""

from statistics import fmean
from typing import Any, NamedTuple

from ctaod_dashboards.records import (
    Records,
    Summary,
    direct_counterparts,
    settings_on,
    stream_names,
    trials_by_id,
)
from ctaod_dashboards.tradeoff import Setting, Trial


class Budget(NamedTuple):
    min_fps: float | None = None
    max_updates: float | None = None  # a share of the batches

    def allows(self, fps: float, update_share: float = 0) -> bool:
        return fps >= (self.min_fps or 0) and (self.max_updates is None or update_share <= self.max_updates)

    def words(self) -> str:
        """Empty without a limit."""
        limits = [] if self.min_fps is None else [f"at least {self.min_fps:g} FPS"]
        limits += (
            [] if self.max_updates is None else [f"updates on at most {100 * self.max_updates:g}% of batches"]
        )
        return " and ".join(limits)


def best_within(summary: Summary, budget: Budget, records: Records) -> dict[str, Any] | None:
    """Of a study on streams, in the form of a job's own recommendation. None if no setting qualifies."""
    validation = stream_names(summary, "validation")
    validated = {_key(each.trials[0]): each for each in settings_on(summary, validation)}
    reported = _reported_settings(summary)
    if "rows" in summary or not validation:
        candidates = reported
    else:  # a sweep may run only its choice on the reported streams
        candidates = list((validated | {_key(each.trials[0]): each for each in reported}).values())
    is_validated = all(_key(trial) in validated for each in candidates for trial in each.trials)
    candidates = candidates if is_validated else reported  # scores on different streams do not compare

    def merit(setting: Setting) -> tuple[float, ...]:
        judged = [validated[_key(trial)] for trial in setting.trials] if is_validated else [setting]
        return fmean(each.mean("mAP") for each in judged), -setting.mean("update_share"), setting.mean("fps")

    allowed = [each for each in candidates if budget.allows(each.mean("fps"), each.mean("update_share"))]
    if not allowed:
        return None
    best = max(allowed, key=merit)
    direct = [] if best.method == "direct" else direct_counterparts(summary, best.trials)
    among = f" of those with {budget.words()}" if budget.words() else ""
    return {
        "varied": best.varied,
        "trials": [trial["id"] for trial in best.trials],
        **{name: best.mean(name) for name in ("mAP", "fps", "update_share")},
        "gain": records.gain(summary, best.trials, direct) if direct else None,
        "reason": f"It has the best mAP{among}." if len(candidates) > 1 else "",
        "selection": "fixed" if len(candidates) == 1 else summary["selection"] if is_validated else "oracle",
    }


def _key(trial: Trial) -> object:
    return trial["params"]["method"], tuple(trial["varied"].items())


def _reported_settings(summary: Summary) -> list[Setting]:
    streams = stream_names(summary, "reported")
    settings = {_key(each.trials[0]): each for each in settings_on(summary, streams)}
    # A row is one candidate, even where it has chosen another setting for each detector.
    for row in (row for row in summary.get("rows", ()) if len(row["streams"]) == len(streams)):
        trials = trials_by_id(summary, [each for cell in row["streams"].values() for each in cell["trials"]])
        common = {
            k: v for k, v in trials[0]["varied"].items() if all(t["varied"].get(k) == v for t in trials)
        }
        settings[_key(trials[0])] = Setting(trials[0]["params"]["method"], common, trials)
    return list(settings.values())
