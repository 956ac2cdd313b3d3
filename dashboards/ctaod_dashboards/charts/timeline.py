"""A trial along its stream: what the thresholds saw, when it updated, and how each domain scored."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ctaod_dashboards.charts.drawing import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    Figure,
    Spec,
    layer,
    logarithmic,
    number,
    points,
    series,
    tooltip,
)
from ctaod_dashboards.records import Records, Summary, direct_counterparts, stream_names
from ctaod_dashboards.tradeoff import Trial, trial_label

_MOST_TRIALS, _MOST_POINTS = 30, 400
_RATIOS = {"gap_ratio": ("Loss / in-domain gap", "tau1"), "rise_ratio": ("Loss / running mean", "tau2")}
_PANEL_HEIGHT = 124


def timeline_figure(summary: Summary, chosen: Sequence[Trial], records: Records) -> Figure:
    reported, first = stream_names(summary, "reported"), {trial["id"] for trial in chosen}
    trials = [
        each
        for each in summary["trials"]
        if each["status"] == "finished" and each["params"]["method"] != "direct"
    ]
    trials.sort(
        key=lambda each: (
            each["id"] not in first,
            each["params"]["stream"] not in reported,
            -each["metrics"]["mAP"],
        )
    )
    return Figure(
        "timeline",
        "Along the stream",
        "Bands are domains, which the method is never told. A ratio above its dashed threshold causes an "
        "update. "
        f"A long stream shows each stretch's highest ratio. The list holds up to {_MOST_TRIALS} trials, the "
        "best first.",
        {
            trial_label(trial): _timeline(trial, summary, records.steps(trial))
            for trial in trials[:_MOST_TRIALS]
        },
        is_wide=True,
    )


def _timeline(trial: Trial, summary: Summary, steps: pa.Table) -> Spec:
    ends = np.cumsum([domain["forward_steps"] for domain in trial["domains"]]).tolist()
    bands = [
        {"domain": domain["name"], "start": end - domain["forward_steps"], "end": end, "shaded": n % 2 == 0}
        for n, (domain, end) in enumerate(zip(trial["domains"], ends, strict=True))
    ]
    panels = [
        _ratio_layers(steps, name, title, trial["params"][threshold], threshold)
        for name, (title, threshold) in _RATIOS.items()
        if name in steps.column_names
    ]
    updates = _thinned(steps["updated"].to_numpy().cumsum(), "updates")
    so_far = {
        "x": _batch("batch"),
        "y": number("updates", "Updates so far", domain=[0, ends[-1]]),
        "tooltip": tooltip(batch="Batch", updates="Updates"),
    }
    panels.append([_with(updates, layer("line", so_far, color=BLUE))])
    panels.append(list(_score_layers(trial, summary, bands)))

    shading = _with(
        bands,
        layer(
            "rect",
            {"x": _batch("start"), "x2": {"field": "end"}},
            where="shaded",
            color="#8c99ab",
            opacity=0.13,
        ),
    )
    width = f"width * (datum.end - datum.start) / {ends[-1]} - 4"
    names = {"x": _batch("start"), "text": {"field": "domain"}, "tooltip": tooltip(domain="Domain")}
    panels[0].append(
        _with(
            bands,
            layer(
                "text", names, align="left", baseline="bottom", y=-5, dx=2, limit={"expr": f"max({width}, 1)"}
            ),
        )
    )
    last = _with(
        bands, layer("rect", {"x": _batch("start") | {"axis": {"title": "Batch", "grid": False}}}, opacity=0)
    )
    panels[-1].insert(0, last)
    return {
        "vconcat": [
            {"layer": [shading, *layers], "height": _PANEL_HEIGHT, "resolve": {"axis": {"x": "independent"}}}
            for layers in panels
        ],
        "spacing": 14,
        "resolve": {"scale": {"x": "shared"}},
    }


def _batch(field: str) -> Spec:
    return {"field": field, "type": "quantitative", "scale": {"nice": False}, "axis": None}


def _with(rows: Sequence[dict[str, Any]], drawn: Spec) -> Spec:
    return {"data": {"values": rows}, **drawn}


def _thinned(values: np.ndarray, field: str) -> list[dict[str, Any]]:
    """Each stretch's highest value, at its own batch, counted from 1: a spike is what causes an update."""
    stretch = math.ceil(len(values) / _MOST_POINTS)
    known = np.pad(np.where(np.isfinite(values), values, -1), (0, -len(values) % stretch), constant_values=-1)
    peaks = known.reshape(-1, stretch).argmax(1) + np.arange(0, len(known), stretch)
    return [{"batch": int(n) + 1, field: float(f"{known[n]:.6g}")} for n in peaks if known[n] >= 0]


def _ratio_layers(steps: pa.Table, name: str, title: str, limit: Any, threshold: str) -> list[Spec]:
    rows = [row for row in _thinned(steps[name].to_numpy(), name) if row[name] > 0]
    mark = (
        [{name: float(limit), "text": f"{threshold} = {float(limit):g}"}]
        if 0 < float(limit) < math.inf
        else []
    )
    values = [row[name] for row in (*rows, *mark)]
    room_for_the_label = 1.6 * max(values, default=1)
    y = logarithmic(name, title, [*values, room_for_the_label], most_ticks=4)
    line = layer(
        "line",
        {"x": _batch("batch"), "y": y, "tooltip": tooltip(batch="Batch", **{name: title})},
        color=BLUE,
        strokeWidth=1.3,
    )
    place: Spec = {"align": "right", "x": "width", "dx": -4}
    if not mark:
        return [
            _with(rows, line),
            _with([{}], layer("text", {}, text=f"{threshold} = {float(limit):g}", y=9, color=GREY, **place)),
        ]
    return [
        _with(rows, line),
        _with(mark, layer("rule", {"y": y}, color=ORANGE, strokeDash=[5, 4], strokeWidth=1.5)),
        _with(mark, layer("text", {"y": y, "text": {"field": "text"}}, dy=-8, color=INK, **place)),
    ]


def _score_layers(trial: Trial, summary: Summary, bands: Sequence[dict[str, Any]]) -> Iterator[Spec]:
    runs = dict(
        zip(("Adapted", "Direct-Test"), (trial, *direct_counterparts(summary, [trial])), strict=False)
    )
    rows = [
        {**band, "run": label, "mAP": points(domain["mAP"])}
        for label, own in runs.items()
        for band, domain in zip(bands, own["domains"], strict=True)
        if domain["mAP"] is not None
    ]
    marks = {
        channel: own | {"legend": {"orient": "bottom", "symbolType": "stroke"}}
        for channel, own in series("run", runs, "strokeDash").items()
    }
    place = {"x": _batch("start"), "x2": {"field": "end"}, "y": number("mAP", "mAP (%)", zero=True)}
    yield _with(
        rows,
        layer(
            "rule",
            {**place, **marks, "tooltip": tooltip(run="Run", domain="Domain", mAP="mAP (%)")},
            strokeWidth=2.5,
        ),
    )
