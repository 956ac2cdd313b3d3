"""A study's report as Markdown, from its stored summary."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ctaod_dashboards.tables import domain_table, percent, table
from ctaod_dashboards.tradeoff import Setting, Trial, group_settings, pareto_front, setting_label

SYNTHETIC_NOTE = "The data is synthetic: these scores say nothing about real images."
_COST_HEADER = ["mAP", "Updates", "FPS", "Peak MB"]


def render_report(summary: Mapping[str, Any]) -> str:
    """It ends with the answer, which is what stays on the screen."""
    trials = summary["trials"]
    parts = [f"# {summary['name']}"]
    if summary["synthetic"]:
        parts.append(SYNTHETIC_NOTE)
    machines = {
        ", ".join(trial["run"][key] for key in ("hardware", "precision", "step"))
        for trial in trials
        if "run" in trial
    }
    if machines:
        parts.append(
            f"Scores are percentages; mAP is COCO's, averaged over domains.\n"
            f"Run on: {'; '.join(sorted(machines))}."
        )
    for stream in dict.fromkeys(trial["params"]["stream"] for trial in trials):
        if settings := group_settings([trial for trial in trials if trial["params"]["stream"] == stream]):
            only = settings[0].trials[0]["domains"] if summary["job"] == "train_source" else None
            parts += [f"## Stream {stream}", domain_table(only) if only else _stream_table(settings)]
    if failed := [trial for trial in trials if trial["status"] == "failed"]:
        parts += ["## Failed trials", "\n".join(_failure(trial) for trial in failed)]
    if len(settings := group_settings(trials)) > 1:
        rows = [[setting.label, *_costs(setting)] for setting in pareto_front(settings)]
        parts += ["## Pareto front of mAP and FPS", table(["Setting", *_COST_HEADER], rows)]
    if summary.get("recommended"):
        parts += ["## Recommended", _recommendation(summary["recommended"])]
    if summary.get("model"):
        parts.append(f"The model: {summary['model']}")
    return "\n\n".join(parts) + "\n"


def _costs(setting: Setting) -> list[str]:
    return [
        percent(setting.mean("mAP")),
        f"{setting.mean('backward_steps'):.0f}/{setting.mean('forward_steps'):.0f}",
        f"{setting.mean('fps'):.1f}",
        f"{setting.mean('peak_memory_mb'):.0f}",
    ]


def _stream_table(settings: Sequence[Setting]) -> str:
    names = [domain["name"] for domain in settings[0].trials[0]["domains"]]

    def score(setting: Setting, position: int) -> str:
        scores = [trial["domains"][position]["mAP"] for trial in setting.trials]
        return percent(None if None in scores else fmean(scores))

    rows = [
        [setting.label, *(score(setting, position) for position in range(len(names))), *_costs(setting)]
        for setting in settings
    ]
    return table(["Setting", *names, *_COST_HEADER], rows)


def _failure(trial: Trial) -> str:
    cause = " ".join(trial["error"].replace("`", "'").split())
    label = setting_label(trial["params"]["method"], trial["varied"])
    return f"- {label} on {trial['params']['stream']}: `{cause}`"


def _recommendation(choice: Mapping[str, Any]) -> str:
    others = {name: value for name, value in choice["varied"].items() if name not in ("tau1", "tau2")}
    values = setting_label("", {"tau1": choice["tau1"], "tau2": choice["tau2"], **others}).strip()
    lines = [
        f"**{values}**: mAP {percent(choice['mAP'])} at {choice['fps']:.1f} FPS, "
        f"updating on {choice['update_share']:.0%} of batches.",
        f"It updates least of the align-skip settings within {percent(choice['tolerance'])} points of "
        "their best.",
    ]
    if gain := choice.get("gain"):
        mean, low, high = (f"{100 * gain[key]:+.1f}" for key in ("mean", "low", "high"))
        lines.append(f"Against Direct-Test: {mean} points (95% paired bootstrap interval {low} to {high}).")
        if gain["low"] <= 0:
            lines.append(
                "Adaptation does not clearly help here." if gain["high"] >= 0 else "Adaptation harms here."
            )
    lines.append("It was chosen on the streams above (oracle selection), so expect less on new data.")
    return "\n".join(lines)
