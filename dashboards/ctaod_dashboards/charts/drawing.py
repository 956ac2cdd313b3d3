"""What all figures share. Names from users' files appear only as data, which Vega draws as text."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Spec = dict[str, Any]

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31", "#999933")
BLUE, ORANGE, INK, GREY = PALETTE[0], PALETTE[1], "#1b2330", "#6b7482"
_SHAPES = ("circle", "triangle-up", "diamond", "cross", "triangle-down", "triangle-left", "triangle-right")
_DASHES = ([1, 0], [6, 3], [2, 2], [8, 3, 2, 3])
_BASELINES = ("direct", "Direct-Test", "plain")
_FIRST = ("align-skip", "align", "evenly-skip")  # each keeps its colour from one figure to the next
HEIGHT = 270

THEME: Spec = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "background": "white",
    "view": {"stroke": None},
    "axis": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titlePadding": 8,
        "labelColor": INK,
        "titleColor": INK,
        "gridColor": "#e8ebef",
        "domainColor": "#aab1bc",
        "tickColor": "#aab1bc",
        "labelLimit": 170,
    },
    "axisQuantitative": {"tickCount": 6},
    "legend": {
        "orient": "top",
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "labelLimit": 260,
    },
    "text": {"fontSize": 12, "color": INK},
}


class Figure(NamedTuple):
    name: str  # of its files
    title: str
    caption: str
    variants: dict[str, Spec]  # the reader chooses among them; the first is the default
    is_wide: bool = False


def layered(rows: Iterable[dict[str, Any]], *layers: Spec, height: int = HEIGHT) -> Spec:
    rows = list(rows)
    drawn = [
        each
        for each in layers
        if "transform" not in each or any(row[each["transform"][0]["filter"]["field"]] for row in rows)
    ]
    return {"data": {"values": rows}, "layer": drawn, "height": height}


def layer(mark: str, encoding: Spec, *, where: str = "", **look: Any) -> Spec:
    """`where` names a field: only the rows in which it is true are drawn."""
    only = {"transform": [{"filter": {"field": where, "equal": True}}]} if where else {}
    return {"mark": {"type": mark, **look}, "encoding": encoding, **only}


def number(field: str, title: str | None, **scale: Any) -> Spec:
    scale = scale if scale.get("type") == "log" else {"zero": False, **scale}
    return {"field": field, "type": "quantitative", "title": title, "scale": scale}


def score(field: str, title: str, values: Iterable[float]) -> Spec:
    """Its scale spans at least a point, so that noise does not look like an effect."""
    low, high = min(values := list(values)), max(values)
    margin = max((1 - (high - low)) / 2, (high - low) / 20)
    return number(field, title, domain=[max(low - margin, 0), high + margin], nice=False)


def logarithmic(field: str, title: str, values: Iterable[float], most_ticks: int = 7) -> Spec:
    """With round ticks only: Vega would draw nine in each decade."""
    low, high = min(values := list(values), default=1) / 1.15, max(values, default=1) * 1.15
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in (range(1, 10), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for decade in decades for step in steps if low <= (tick := step * 10.0**decade) <= high]
        if len(ticks) <= most_ticks:
            break
    axis = {"values": ticks[:: math.ceil(len(ticks) / most_ticks) or 1], "format": ",~r", "tickCount": 99}
    return number(field, title, type="log", domain=[low, high], nice=False) | {"axis": axis}


def ordered(field: str, title: str | None, values: Iterable[Any]) -> Spec:
    order = list(dict.fromkeys(values))
    return {
        "field": field,
        "type": "ordinal",
        "title": title,
        "scale": {"domain": order},
        "axis": {"labelAngle": 0, "labelOverlap": True},
    }


def tooltip(**titles: str) -> list[Spec]:
    return [{"field": field, "title": title} for field, title in titles.items()]


def series(field: str, names: Iterable[str], second: str) -> Spec:
    """Colour, and `shape` or `strokeDash` as well, so that colour is never the only sign."""
    names = sorted(dict.fromkeys(names), key=lambda name: name not in _BASELINES)
    free = [n for n in range(len(names) + len(_FIRST)) if n >= len(_FIRST) or _FIRST[n] not in names]
    numbers = [
        -1 if name in _BASELINES else _FIRST.index(name) if name in _FIRST else free.pop(0) for name in names
    ]

    def channel(baseline: Any, others: Sequence[Any]) -> Spec:
        chosen = [baseline if n < 0 else others[n % len(others)] for n in numbers]
        return {"field": field, "type": "nominal", "title": None, "scale": {"domain": names, "range": chosen}}

    return {
        "color": channel(INK, PALETTE),
        second: channel("square", _SHAPES) if second == "shape" else channel([4, 4], _DASHES),
    }


def points(fraction: float) -> float:
    return round(100 * fraction, 2)
