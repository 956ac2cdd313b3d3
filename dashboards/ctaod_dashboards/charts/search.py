"""How the searched settings matter: the thresholds, the reduction ratio, and each one's importance."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ctaod_dashboards.charts.drawing import (
    BLUE,
    ORANGE,
    Figure,
    Spec,
    layer,
    layered,
    logarithmic,
    number,
    ordered,
    points,
    score,
    series,
    tooltip,
)
from ctaod_dashboards.charts.streams import is_chosen, settings_by_stream
from ctaod_dashboards.records import Summary, stream_names
from ctaod_dashboards.stream_tables import row_setting
from ctaod_dashboards.tradeoff import Setting, Trial, value_text

# A metric's title, and the factor to its unit.
_METRICS = {
    "mAP": ("mAP (%)", 100),
    "update_share": ("Updates (% of batches)", 100),
    "fps": ("Speed (images per second)", 1),
    "trained_parameters": ("Trained parameters", 1),
    "peak_memory_mb": ("Peak memory (MB)", 1),
}
_MOST_LABELLED_CELLS = 9  # along a side


def search_figures(summary: Summary, chosen: Sequence[Trial]) -> Iterator[Figure]:
    by_stream = settings_by_stream(summary) if summary["job"] == "sweep_skip" else {}
    searched = {
        label: own
        for label, settings in by_stream.items()
        if len(own := [each for each in settings if each.method == "align-skip"]) > 1
    }
    yield Figure(
        "thresholds",
        "The two thresholds",
        "A batch updates when its loss passes tau1 times the in-domain gap, or tau2 times its running mean. "
        "Other searched settings are averaged. The outline marks the recommendation.",
        {
            f"{_METRICS[metric][0]}, {label}": _thresholds(settings, metric, chosen)
            for label, settings in searched.items()
            for metric in ("mAP", "update_share", "fps")
            if {"tau1", "tau2"} & settings[0].varied.keys()
        },
    )
    ratios = {
        label: own
        for label, own in (searched or _ratio_rows(summary)).items()
        if len({each.varied.get("r") for each in own}) > 1
    }
    for metric, name in (("mAP", "mAP"), ("trained_parameters", "parameters"), ("peak_memory_mb", "memory")):
        yield Figure(
            f"r-against-{name.lower()}",
            f"r against {name}",
            "An adaptor's hidden width is its input's over r.",
            {label: _against_r(settings, metric) for label, settings in ratios.items()},
        )
    yield importance_figure(
        {
            label: (
                [each.varied for each in own],
                {
                    title: [each.mean(name) for each in own]
                    for name, title in (("mAP", "mAP"), ("fps", "FPS"))
                },
            )
            for label, own in searched.items()
        }
    )


def importance_figure(
    studies: Mapping[str, tuple[Sequence[Mapping[str, Any]], Mapping[str, Sequence[float]]]],
) -> Figure:
    """From each variant's points, and each metric's values at them."""
    variants = {}
    for label, (settings, metrics) in studies.items():
        names = [name for name in settings[0] if len({str(each[name]) for each in settings}) > 1]
        rows = [
            {
                "setting": name,
                "metric": metric,
                "share": points(explained_share([each[name] for each in settings], values)),
            }
            for name in names
            for metric, values in metrics.items()
        ]
        if len(names) > 1:
            encoding = {
                "x": number("share", "Variance explained (%)", domain=[0, 100]),
                "y": ordered("setting", None, names),
                "yOffset": {"field": "metric", "sort": list(metrics)},
                "color": series("metric", metrics, "shape")["color"],
                "tooltip": tooltip(setting="Setting", metric="Of", share="Share (%)"),
            }
            beside = {**encoding, "text": {"field": "metric"}, "color": {"value": "#1b2330"}}
            encoding["color"] |= {"legend": None}
            variants[label] = layered(
                rows, layer("bar", encoding), layer("text", beside, align="left", dx=4), height=24 * len(rows)
            )
    caption = "The share of the variance that each setting explains alone. The rest is interaction and noise."
    return Figure("importance", "Which setting matters", caption, variants)


def explained_share(setting: Sequence[Any], metric: Sequence[float]) -> float:
    """The correlation ratio. Sampled values, which hardly repeat, are first put into bins of equal count."""
    group = np.unique([str(value) for value in setting], return_inverse=True)[1]
    if group.max() >= len(setting) / 2 and all(isinstance(value, int | float) for value in setting):
        group = np.argsort(np.argsort(setting)) * max(round(len(setting) ** (1 / 3)), 2) // len(setting)
    values = np.array(metric) - np.mean(metric)
    between = (np.bincount(group, values) ** 2 / np.bincount(group)).sum()
    return float(between / (values**2).sum()) if len(set(metric)) > 1 else 0.0


def _thresholds(settings: Sequence[Setting], metric: str, chosen: Sequence[Trial]) -> Spec:
    (title, factor), cells = _METRICS[metric], defaultdict(list)
    for setting in settings:
        cells[tuple(float(setting.trials[0]["params"][name]) for name in ("tau1", "tau2"))].append(setting)
    axes = [sorted({cell[n] for cell in cells}) for n in range(2)]
    is_grid = math.prod(map(len, axes)) <= 2 * len(cells) or not all(
        0 < v < math.inf for cell in cells for v in cell
    )
    rows: list[dict[str, Any]] = [
        {
            **{
                name: value_text(value) if is_grid else value
                for name, value in zip(("tau1", "tau2"), cell, strict=True)
            },
            "value": round(factor * fmean(each.mean(metric) for each in own), 2),
            "chosen": any(is_chosen(each, chosen) for each in own),
        }
        for cell, own in cells.items()
    ]
    colour = score("value", title, (row["value"] for row in rows))
    colour["scale"]["scheme"], (low, high) = "cividis", colour["scale"]["domain"]
    place = {
        channel: ordered(name, name, map(value_text, axis[::step]))
        if is_grid
        else logarithmic(name, name, axis)
        for channel, name, axis, step in zip("xy", ("tau1", "tau2"), axes, (1, -1), strict=True)
    }

    marks = {
        **place,
        "color": colour | {"legend": {"gradientLength": 180}},
        "tooltip": tooltip(tau1="tau1", tau2="tau2", value=title),
    }
    outline: Spec = {"where": "chosen", "filled": False, "stroke": ORANGE, "strokeWidth": 3}
    if not is_grid:
        return layered(
            rows, layer("circle", marks, size=110, opacity=1), layer("point", place, size=380, **outline)
        )
    layers = [layer("rect", marks, stroke="white", strokeWidth=1), layer("rect", place, **outline)]
    if max(map(len, axes)) <= _MOST_LABELLED_CELLS:
        ink = {
            "condition": {"test": f"datum.value > {(low + high) / 2}", "value": "black"},
            "value": "white",
        }
        layers.append(layer("text", {**place, "text": {"field": "value", "format": ".1f"}, "color": ink}))
    return layered(rows, *layers, height=min(60 * len(axes[1]), 250))


def _ratio_rows(summary: Summary) -> dict[str, list[Setting]]:
    rows = [row for row in summary.get("rows", ()) if row["table"] == "Reduction ratio"]
    return {
        name: [row_setting(row, name, summary) for row in rows if name in row["streams"]]
        for name in stream_names(summary, "reported")
    }


def _against_r(settings: Sequence[Setting], metric: str) -> Spec:
    (title, factor), ratios = _METRICS[metric], sorted({each.varied["r"] for each in settings})
    rows = [
        {
            "r": r,
            "value": round(
                factor * fmean(each.mean(metric) for each in settings if each.varied["r"] == r), 2
            ),
        }
        for r in ratios
    ]
    values = [row["value"] for row in rows]
    y = (
        number("value", title, zero=True)
        if metric == "peak_memory_mb"
        else (score if metric == "mAP" else logarithmic)("value", title, values)
    )
    encoding = {
        "x": ordered("r", "Reduction ratio r", ratios),
        "y": y,
        "tooltip": tooltip(r="r", value=title),
    }
    return layered(rows, layer("line", encoding, color=BLUE, point={"size": 70, "color": BLUE}), height=190)
