"""What each setting gains and costs on a study's streams."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctaod_dashboards.charts.drawing import (
    BLUE,
    GREY,
    INK,
    PALETTE,
    Figure,
    Spec,
    layer,
    layered,
    number,
    ordered,
    points,
    score,
    series,
    tooltip,
)
from ctaod_dashboards.records import Summary, settings_on, stream_names
from ctaod_dashboards.stream_report import searched_role
from ctaod_dashboards.stream_tables import row_label
from ctaod_dashboards.tradeoff import Setting, Trial, pareto_front

_MOST_VARIANTS = 12


def settings_by_stream(summary: Summary) -> dict[str, list[Setting]]:
    """Under a label for people. First come the streams on which every setting runs, and their mean."""
    found = {}
    for role in sorted(("reported", "validation"), key=lambda role: role != searched_role(summary)):
        names = stream_names(summary, role)
        groups = {f"Mean of the {role} streams": names} if len(names) > 1 else {}
        for label, streams in (
            groups | {f"{name} ({role})": [name] for name in names[:_MOST_VARIANTS]}
        ).items():
            found[label] = settings_on(summary, streams)
    return {label: settings for label, settings in found.items() if len(settings) > 1}


def is_chosen(setting: Setting, chosen: Sequence[Trial]) -> bool:
    return any(
        (trial["params"]["method"], trial["varied"]) == (setting.method, setting.varied) for trial in chosen
    )


def stream_figures(summary: Summary, chosen: Sequence[Trial]) -> Iterator[Figure]:
    yield Figure(
        "map-against-fps",
        "Accuracy against speed",
        "Up and right is better. Grey marks the Pareto front, the settings that no other beats in "
        "both; "
        "a dashed line joins Evenly-Skip's. The ring marks the recommendation.",
        {label: _tradeoff(settings, chosen) for label, settings in settings_by_stream(summary).items()},
    )
    gains = {
        name: {
            row_label(row, name): row["streams"][name]["gain"]
            for row in summary.get("rows", ())
            if row["streams"].get(name, {}).get("gain")
        }
        for name in stream_names(summary, "reported")
    }
    yield Figure(
        "gains",
        "Gain over Direct-Test",
        "With 95% paired bootstrap intervals. One that crosses zero is no clear help.",
        {name: gains_chart(own) for name, own in gains.items() if own},
        is_wide=True,
    )


def gains_chart(gains: Mapping[str, Mapping[str, float]]) -> Spec:
    rows = [
        {"setting": label, **{end: points(value) for end, value in gain.items()}}
        for label, gain in gains.items()
    ]
    y, title = ordered("setting", None, gains), "Gain in mAP (points)"
    hover = tooltip(setting="Setting", mean="Gain", low="From", high="To")
    return layered(
        rows,
        layer("rule", {"x": {"datum": 0}}, color=GREY),
        layer(
            "rule",
            {"x": number("low", title, zero=True, padding=10), "x2": {"field": "high"}, "y": y},
            color=BLUE,
            strokeWidth=2,
        ),
        layer(
            "point",
            {"x": number("mean", title, zero=True), "y": y, "tooltip": hover},
            color=BLUE,
            filled=True,
            size=80,
            opacity=1,
        ),
        height=28 * len(rows),
    )


def _tradeoff(settings: Sequence[Setting], chosen: Sequence[Trial]) -> Spec:
    front = {id(setting) for setting in pareto_front(settings)}
    rows: list[dict[str, Any]] = [
        {
            "setting": setting.label,
            "method": setting.method,
            "mAP": points(setting.mean("mAP")),
            "fps": round(setting.mean("fps"), 3),
            "updates": points(setting.mean("update_share")),
            "memory": round(setting.mean("peak_memory_mb")),
            "front": id(setting) in front,
            "evenly": setting.method == "evenly-skip",
            "chosen": is_chosen(setting, chosen),
        }
        for setting in sorted(settings, key=lambda setting: setting.method != "align-skip")
    ]
    place = {
        "x": number("fps", "Speed (images per second)", padding=16),
        "y": score("mAP", "mAP (%)", (row["mAP"] for row in rows)),
    }
    hover = tooltip(setting="Setting", mAP="mAP (%)", fps="FPS", updates="Updates (%)", memory="Peak MB")
    marks = {**place, **series("method", (row["method"] for row in rows), "shape"), "tooltip": hover}
    return layered(
        rows,
        layer("line", place, where="front", color="#c3c9d2", strokeWidth=3),
        layer("circle", place, where="front", color="#d5dae1", size=330, opacity=1),
        layer("line", place, where="evenly", color=PALETTE[2], strokeDash=[5, 4], strokeWidth=1.5),
        layer(
            "point",
            marks,
            filled=True,
            size=90 if len(rows) < 100 else 36,
            opacity=0.9,
            stroke="white",
            strokeWidth=0.6,
        ),
        layer("point", place, where="chosen", size=420, color=INK, strokeWidth=1.5, opacity=1),
    )
