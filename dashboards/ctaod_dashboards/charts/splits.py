"""The figures of a study on splits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from ctaod_core.metrics.miss_rate import EXACT_POINTS
from ctaod_dashboards.charts.drawing import (
    BLUE,
    INK,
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
from ctaod_dashboards.charts.search import importance_figure
from ctaod_dashboards.charts.streams import gains_chart
from ctaod_dashboards.records import Summary, trials_by_id
from ctaod_dashboards.split_tables import Split, label_of
from ctaod_dashboards.tradeoff import Trial, setting_of

_MOST_HISTOGRAMS = 40


def split_figures(summary: Summary) -> Iterator[Figure]:
    splits, by_split = summary.get("splits", []), defaultdict(list)
    for trial in summary["trials"]:
        if trial["status"] == "finished":
            by_split[trial["params"]["split"]].append(trial)
    gains = {
        split["name"]: {label_of(row): row["gain"] for row in split["rows"] if row["gain"]}
        for split in splits
    }
    yield Figure(
        "gains",
        "Gain over the baseline, on the targets",
        "With 95% paired bootstrap intervals over the images, which hold for these seeds alone. "
        "The tables also give intervals over the seeds.",
        {name: gains_chart(own) for name, own in gains.items() if own},
        is_wide=True,
    )
    for metric, name, title in (
        ("mAP", "mAP", "Target mAP (%)"),
        ("miss_rate", "miss rate", "Log-average miss rate (%)"),
    ):
        yield Figure(
            f"clusters-against-{name.lower().replace(' ', '-')}",
            f"Cluster count against {name}",
            f"{'Higher' if metric == 'mAP' else 'Lower'} is better. Dots are trials, the line is their mean, "
            "and the dashed rule is the baseline's.",
            {
                split: chart
                for split, trials in by_split.items()
                if (chart := _against_clusters(trials, metric, title))
            },
        )
    yield Figure(
        "miss-rate-curves",
        "Miss rate against false positives",
        "Lower is better. The mean over the seeds, at the nine rates that the log-average is taken over.",
        {label: chart for split in splits for label, chart in _miss_rate_charts(split, summary)},
    )
    weighed = defaultdict(list)
    for split, trials in by_split.items():
        for trial in trials:
            if "weights" in trial:
                weighed[f"{setting_of(trial)} on {split}"].append(trial["weights"])
    yield Figure(
        "weights",
        "RAPT's weights",
        "Over all proposals of the training. Plain training gives each a weight of 1, the dashed rule. The "
        "last bar holds all that are larger.",
        {label: _histogram(own) for label, own in list(weighed.items())[:_MOST_HISTOGRAMS]},
    )
    searched = {
        split: [trial for trial in trials if "rapt" in trial["params"]["objectives"]]
        for split, trials in by_split.items()
        if summary["job"] == "sweep_rapt"
    }
    metrics = {"Held-out mAP": "held_out_mAP", "Target mAP": "mAP"}
    yield importance_figure(
        {
            split: (
                [t["varied"] for t in own],
                {title: [t["metrics"][name] for t in own] for title, name in metrics.items()},
            )
            for split, own in searched.items()
            if own
        }
    )


def _against_clusters(trials: Sequence[Trial], metric: str, title: str) -> Spec | None:
    scored = [trial for trial in trials if metric in trial["metrics"]]
    rows = [
        {
            "clusters": trial["varied"]["clusters"],
            "setting": setting_of(trial),
            "seed": trial["params"]["seed"],
            "value": points(trial["metrics"][metric]),
        }
        for trial in scored
        if "clusters" in trial["varied"]
    ]
    if len(counts := sorted({row["clusters"] for row in rows})) < 2:
        return None
    place = {
        "x": ordered("clusters", "Clusters", counts),
        "y": score("value", title, (points(trial["metrics"][metric]) for trial in scored)),
    }
    layers = [
        layer("line", {**place, "y": place["y"] | {"aggregate": "mean"}}, color=BLUE),
        layer(
            "circle",
            {**place, "tooltip": tooltip(setting="Setting", seed="Seed", value=title)},
            color=BLUE,
            size=60,
            opacity=0.75,
        ),
    ]
    if baseline := [
        t
        for t in scored
        if t["params"]["objective"] == trials[0]["params"]["objective"] and "clusters" not in t["varied"]
    ]:
        mean = {
            "value": points(fmean(t["metrics"][metric] for t in baseline)),
            "setting": baseline[0]["params"]["objective"],
        }
        layers += [
            {"data": {"values": [mean]}, **drawn}
            for drawn in (
                layer("rule", {"y": place["y"]}, color=INK, strokeDash=[5, 4]),
                layer("text", {"y": place["y"], "text": {"field": "setting"}}, align="left", x=4, dy=-8),
            )
        ]
    return layered(rows, *layers, height=220)


def _miss_rate_charts(split: Split, summary: Summary) -> Iterator[tuple[str, Spec]]:
    seeds = {label_of(row): trials_by_id(summary, row["trials"]) for row in split["rows"]}
    for position, target in enumerate(split["targets"] if seeds else ()):
        curves = {
            label: [t["domains"][position]["miss_rates"] for t in trials] for label, trials in seeds.items()
        }
        for subset in sorted(next(iter(curves.values()))[0], key=lambda name: name != "all"):
            rows: list[Spec] = [
                {"setting": label, "false": round(float(rate), 4), "missed": points(float(missed))}
                for label, own in curves.items()
                for rate, missed in zip(EXACT_POINTS, np.mean([each[subset] for each in own], 0), strict=True)
            ]
            # A logarithmic axis is the custom, but has no place for a rate of zero.
            missed = [row["missed"] for row in rows]
            encoding = {
                "x": logarithmic("false", "False positives per image", EXACT_POINTS.tolist(), most_ticks=5),
                "y": (logarithmic if all(missed) else score)("missed", "Miss rate (%)", missed),
                **series("setting", curves, "strokeDash"),
                "tooltip": tooltip(setting="Setting", false="False positives", missed="Miss rate (%)"),
            }
            yield (
                f"{target}, {subset} ({split['name']})",
                layered(rows, layer("line", encoding, strokeWidth=2), height=220),
            )


def _histogram(seeds: Sequence[dict[str, list[float]]]) -> Spec:
    edges, shares = seeds[0]["edges"], np.mean([each["shares"] for each in seeds], 0)
    rows = [
        {"from": edges[n], "to": edges[n + 1], "share": points(float(share))}
        for n, share in enumerate(shares)
    ]
    encoding = {
        "x": number("from", "Weight", zero=True) | {"bin": "binned", "axis": {"tickMinStep": 1}},
        "x2": {"field": "to"},
        "y": number("share", "Proposals (%)", zero=True),
        "tooltip": tooltip(**{"from": "From", "to": "To", "share": "Proposals (%)"}),
    }
    return layered(
        rows,
        layer("bar", encoding, color=BLUE),
        layer("rule", {"x": {"datum": 1}}, color=INK, strokeDash=[5, 4]),
        height=220,
    )
