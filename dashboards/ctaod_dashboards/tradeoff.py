"""Accuracy against cost: each setting's means, the Pareto front, and a recommendation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

Trial = Mapping[str, Any]  # an entry of a study's `trials`


@dataclass(frozen=True)
class Setting:
    method: str
    varied: dict[str, Any]  # the settings that tell it from the others of its method
    trials: list[Trial]  # one per stream and seed

    def mean(self, metric: str) -> float:
        return fmean(trial["metrics"][metric] for trial in self.trials)

    @property
    def label(self) -> str:
        return setting_label(self.method, self.varied)


def value_text(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def setting_label(method: str, varied: Mapping[str, Any]) -> str:
    return " ".join([method, *(f"{name}={value_text(value)}" for name, value in varied.items())])


def setting_of(trial: Trial) -> str:
    return setting_label(trial["params"].get("method") or trial["params"]["objective"], trial["varied"])


def place_of(trial: Trial) -> str:
    """Its stream or its split."""
    return str(trial["params"].get("stream") or trial["params"]["split"])


def trial_label(trial: Trial) -> str:
    label, seed = f"{setting_of(trial)} on {place_of(trial)}", trial["params"]["seed"]
    return f"{label}, seed {seed}" if seed else label


def group_settings(trials: Sequence[Trial]) -> list[Setting]:
    """A setting with a failed trial is left out: its mean would cover other streams than the rest."""
    groups = defaultdict(list)
    for trial in trials:
        groups[trial["params"]["method"], tuple(trial["varied"].items())].append(trial)
    return [
        Setting(method, dict(varied), members)
        for (method, varied), members in groups.items()
        if all(trial["status"] == "finished" for trial in members)
    ]


def pareto_front(settings: Sequence[Setting]) -> list[Setting]:
    """Those that no other beats in both mAP and FPS, fastest first."""
    front: list[Setting] = []
    for setting in sorted(settings, key=lambda setting: (-setting.mean("fps"), -setting.mean("mAP"))):
        if not front or setting.mean("mAP") > front[-1].mean("mAP"):
            front.append(setting)
    return front


def recommend(settings: Sequence[Setting], tolerance: float) -> Setting | None:
    """The `align-skip` setting with the fewest updates among those within `tolerance` of its best mAP.

    Updates stand for cost here because, unlike FPS, they do not depend on what else the machine was doing.
    """
    candidates = [setting for setting in settings if setting.method == "align-skip"]
    if not candidates:
        return None
    floor = max(setting.mean("mAP") for setting in candidates) - tolerance
    good = (setting for setting in candidates if setting.mean("mAP") >= floor)
    return min(good, key=lambda setting: (setting.mean("update_share"), -setting.mean("mAP")))
