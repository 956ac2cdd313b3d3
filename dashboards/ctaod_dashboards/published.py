"""The scores of Yoo et al. (arXiv 2312.08875v1, Tables 1 to 6), for streams that follow their protocol."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from ctaod_core.data.corruptions import BENCHMARK_CORRUPTIONS

# Columns, images, severity, metric, resets, batch size and short side.
_PROTOCOLS = {
    (",".join([*BENCHMARK_CORRUPTIONS, "clean"]), 80_000, "5", "coco", 0, 4, 800): "coco",
    ("cloudy,overcast,fog,rain,dawn,night,clear", 15_250, "none", "coco", 0, 4, 800): "discrete",
    ("fog,rain", 16_000, "none", "coco", 4, 4, 800): "continuous",
    ("fog,rain,snow,clear", 4 * 3741, "5", "voc", 0, 16, 370): "kitti",
}
_FORMATS = {"coco": ["coco"], "discrete": ["shift"], "continuous": ["shift"], "kitti": ["kitti", "voc"]}
_LONG_SIDE = 1333
# The paper tunes the other baselines' settings, so any of those is its protocol.
_FIXED = {"prior": 128, "initial_rate": 1e-3, "rate_decay": 0.94, "min_rate": 1e-4, "tau1": 1.1, "tau2": 1.05}
# A protocol, a row, and its score on each domain.
_SCORES = {
    "swin-t": """
coco direct 9.7 11.4 10.0 13.4 7.5 12.1 5.2 20.7 24.8 36.1 36.0 12.9 19.1 4.9 15.8 43.0
coco actmad 10.7 12.0 9.4 12.3 5.7 9.5 4.5 15.3 17.5 27.6 28.2 1.1 16.7 2.6 8.7 36.3
coco mean-teacher 10.0 12.1 11.2 12.8 8.1 12.1 4.9 19.6 23.7 34.9 34.0 8.0 18.9 6.1 17.6 41.0
coco align 13.6 16.6 16.1 14.0 13.6 14.2 8.3 23.7 27.2 37.4 36.4 27.2 27.2 22.2 22.3 42.3
coco align-skip 13.3 15.3 15.1 14.0 12.8 13.9 6.5 22.0 25.4 35.5 34.9 26.5 25.9 23.4 20.2 41.2
discrete direct 50.0 38.9 23.1 45.1 26.9 39.5 45.9
discrete actmad 49.8 38.4 21.4 43.1 19.0 32.0 44.8
discrete mean-teacher 50.0 39.2 25.7 45.4 26.0 37.5 42.2
discrete align 50.3 39.2 32.2 46.7 30.4 39.9 44.3
discrete align-skip 50.3 39.7 29.1 47.1 30.2 41.5 45.9
continuous direct 18.1 21.1
continuous actmad 15.6 16.3
continuous mean-teacher 20.4 24.3
continuous align 23.9 22.6
continuous align-skip 25.1 23.8
kitti direct 46.9 69.5 28.7 89.6
kitti actmad 53.3 78.1 41.2 90.7
kitti mean-teacher 54.5 80.2 43.2 92.4
kitti align 56.7 82.1 64.6 91.8
kitti align-skip 57.4 81.5 64.3 91.3
""",
    "resnet50": """
coco direct 9.1 11.0 9.8 12.6 4.5 8.8 4.6 19.1 23.1 38.4 38.0 21.4 15.6 5.3 11.9 44.2
coco norm 9.9 11.9 11.0 12.6 5.2 9.1 5.1 19.4 23.5 38.2 37.6 22.4 17.2 5.7 10.3 43.4
coco dua 9.8 11.7 10.8 12.8 5.2 8.9 5.1 19.3 23.7 38.4 37.8 22.3 17.2 5.4 10.1 44.1
coco actmad 9.1 9.6 7.0 11.0 3.2 6.1 3.3 12.8 14.0 27.7 27.8 3.9 12.9 2.3 7.2 34.3
coco mean-teacher 9.6 12.5 12.0 4.0 2.9 4.8 3.1 16.2 23.5 35.1 34.0 21.8 16.6 8.2 12.7 40.3
coco align 12.7 17.8 17.5 12.4 11.5 11.3 6.6 22.8 26.9 38.6 38.5 28.0 25.1 21.2 22.2 41.8
coco align-skip 14.4 17.1 16.0 13.9 11.7 12.2 6.3 22.1 25.5 37.7 37.1 25.5 24.1 23.1 21.1 42.8
discrete direct 49.4 37.9 19.7 43.1 20.1 35.3 45.6
discrete norm 49.7 38.6 22.9 44.7 25.1 37.4 45.5
discrete dua 45.2 31.5 27.7 31.9 15.2 18.6 21.1
discrete actmad 49.2 37.7 18.0 40.6 16.0 32.9 44.3
discrete mean-teacher 49.6 38.4 26.8 43.4 26.6 33.1 41.6
discrete align 49.7 38.7 27.4 46.3 27.4 37.6 43.8
discrete align-skip 49.7 38.8 26.9 46.2 27.6 38.8 45.0
continuous direct 12.1 15.4
continuous norm 16.9 19.4
continuous dua 22.5 22.4
continuous actmad 12.7 16.3
continuous mean-teacher 16.0 20.8
continuous align 20.9 21.9
continuous align-skip 20.0 22.5
kitti direct 33.4 63.5 29.8 88.6
kitti norm 38.4 66.4 35.9 87.3
kitti dua 34.8 67.7 30.9 89.0
kitti actmad 40.4 66.5 42.7 84.5
kitti mean-teacher 39.6 71.3 43.5 88.2
kitti align 45.6 71.4 52.5 88.3
kitti align-skip 45.8 71.3 50.9 88.4
""",
}
# The ablations give means alone: on COCO-C, SHIFT-Discrete and SHIFT-Continuous.
_ABLATIONS: dict[str, dict[str, tuple[float | None, ...]]] = {
    "swin-t": {
        "backbone": (None, 38.4, 20.6),
        "norms": (None, 38.5, 20.0),
        "image": (16.7, 36.6, 19.1),
        "unweighted": (17.8, 39.7, 25.1),
        "r=1": (22.6, 40.0, 21.3),
        "r=2": (22.6, 40.3, 23.2),
        **dict.fromkeys(("r=4", "r=8", "r=16", "r=64"), (22.6, 40.4, 23.2)),
    },
    "resnet50": {
        "backbone": (None, 37.6, 20.4),
        "norms": (None, 37.9, 20.2),
        "image": (18.1, 37.0, 16.0),
        "unweighted": (18.9, 38.0, 23.4),
        "r=1": (22.5, 38.7, 20.8),
        "r=2": (22.4, 38.7, 20.9),
        "r=4": (22.3, 38.6, 21.3),
        "r=8": (22.3, 38.6, 21.4),
        "r=16": (22.2, 38.6, 21.4),
        "r=64": (22.1, 38.7, 21.3),
    },
}


class Published(NamedTuple):
    """Fractions. A mean is that of the paper's own columns, since its averages follow no single rule."""

    mean: float
    domains: tuple[float, ...]  # empty for an ablation


def published(stream: Mapping[str, Any], params: Mapping[str, Any]) -> Published | None:
    """For a summary's stream and a trial's parameters."""
    facts = [stream[name] for name in ("domains", "images", "severity", "metric", "resets")]
    protocol, row = _PROTOCOLS.get((*facts, params["batch_size"], params["short_side"])), _row(params)
    if protocol is None or stream["backbone"] not in _SCORES or stream["format"] not in _FORMATS[protocol]:
        return None
    if (params["long_side"] or params["short_side"] * 5 // 3) != _LONG_SIDE:
        return None
    for line in _SCORES[stream["backbone"]].splitlines():
        if line.startswith(f"{protocol} {row} "):
            scores = tuple(float(score) / 100 for score in line.split()[2:])
            return Published(fmean(scores), scores)
    means = dict(
        zip(("coco", "discrete", "continuous"), _ABLATIONS[stream["backbone"]].get(row, ()), strict=False)
    )
    return Published(mean / 100, ()) if (mean := means.get(protocol)) else None


def _row(params: Mapping[str, Any]) -> str:
    method = str(params["method"])
    if any(params.get(name, value) != value for name, value in _FIXED.items()):
        return ""
    if not method.startswith("align"):
        return method
    departures = [
        params["update"] != "adaptors" and params["update"],
        params["update"] == "adaptors" and params["r"] != 32 and f"r={params['r']}",
        not params["object_loss"] and "image",
        params["object_loss"] and params["class_weight"] == "none" and "unweighted",
    ]
    if method == "align":
        return " and ".join(str(each) for each in departures if each) or method
    return "" if any(departures) else method
