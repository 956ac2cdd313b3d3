"""The curves that MLflow draws, from stored files."""

import math

import numpy as np

from ctaod_platform.stages.trial_files import steps_file
from ctaod_platform.store import Store

Curves = list[tuple[str, float, int]]  # name, value and step

_CURVE_POINTS = 500


def stream_curves(store: Store, trial_id: str) -> Curves:
    """Each signal against the batch's position in the stream. The store keeps every batch."""
    steps = store.read_table(steps_file(trial_id))
    series = {
        name: steps[name].to_numpy()
        for name in steps.column_names
        if name not in ("domain", "updated", "non_finite", "forced")
    }
    series["updates"] = steps["updated"].to_numpy().cumsum()
    points = []
    for name, values in series.items():
        known = np.flatnonzero(np.isfinite(values))
        thinned = known[::-1][:: max(math.ceil(len(known) / _CURVE_POINTS), 1)][::-1]  # keeps the last
        points += [(f"stream/{name}", float(values[step]), int(step)) for step in thinned]
    return points


def training_curves(store: Store, record_file: str, prefix: str) -> Curves:
    return [
        (f"{prefix}/{name}", value, point["step"])
        for point in store.read_json(record_file)["curve"]
        for name, value in point.items()
        if name != "step"
    ]
