"""What a trial leaves in the store. Reading it needs no PyTorch."""

from typing import Any

import numpy as np
import pyarrow as pa

from ctaod_core.metrics.predictions import Predictions
from ctaod_platform.store import Store

Result = dict[str, Any]  # `metrics`, `domains`, `run` and perhaps `pruned`; or `error`
_CORNERS = ("x1", "y1", "x2", "y2")


def result_file(trial_id: str) -> str:
    """Written last: a trial is finished once this exists."""
    return f"trials/{trial_id}/result.json"


def pruned_file(trial_id: str) -> str:
    return f"trials/{trial_id}/pruned.json"


def steps_file(trial_id: str) -> str:
    return f"trials/{trial_id}/steps.parquet"


def predictions_file(trial_id: str, position: int) -> str:
    return f"trials/{trial_id}/predictions-{position}.parquet"


def status_of(result: Result) -> str:
    return "failed" if "error" in result else "pruned" if "pruned" in result else "finished"


def predictions_table(predictions: Predictions) -> pa.Table:
    image, xyxy, label, score = predictions
    return pa.table(
        {"image": image, **dict(zip(_CORNERS, xyxy.T, strict=True)), "label": label, "score": score}
    )


def predictions_in(table: pa.Table) -> Predictions:
    image, label, score = (table[name].to_numpy() for name in ("image", "label", "score"))
    return Predictions(
        image, np.column_stack([table[corner].to_numpy() for corner in _CORNERS]), label, score
    )


def read_predictions(store: Store, trial_id: str, position: int) -> Predictions:
    return predictions_in(store.read_table(predictions_file(trial_id, position)))
