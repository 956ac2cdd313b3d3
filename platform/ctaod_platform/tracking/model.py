"""A bundle as an MLflow model. MLflow imports this module to load one."""

from pathlib import Path
from typing import Any

import numpy as np

from ctaod_dashboards.records import Summary
from ctaod_platform.store import Store
from ctaod_platform.tracking import mlflow_client
from ctaod_platform.tracking.projection import Projection


def log_bundle(folder: Path, trial_id: str, summary: Summary, projection: Projection, store: Store) -> str:
    """Beside the trial's run, once. Returns its `models:/` address."""
    client, (experiment, run) = mlflow_client(store), projection.place_of(trial_id)
    name = f"trial-{trial_id}"
    for model in client.search_logged_models([experiment], f"name = '{name}'"):
        if model.status == "READY":
            return str(model.model_uri)
        client.delete_logged_model(model.model_id)
    model = client.create_logged_model(experiment, name, run, {"ctaod.study": summary["id"]})
    client.log_model_artifacts(model.model_id, str(folder))
    client.finalize_logged_model(model.model_id, "READY")
    return str(model.model_uri)


def describe_as_model(folder: Path) -> None:
    from mlflow import models, pyfunc

    pyfunc.add_to_model(model := models.Model(), loader_module=__name__)
    model.save(folder / "MLmodel")


class _PythonFunction:
    def __init__(self, folder: str) -> None:
        from ctaod_core.live import AdaptiveDetector

        self._detector = AdaptiveDetector.load(folder)

    def get_raw_model(self) -> Any:
        return self._detector

    def predict(self, frames: Any, params: object = None) -> list[dict[str, Any]]:
        """One batch of arrays. Text is not taken for a path, since it may come from a server's client."""
        is_one = isinstance(frames, np.ndarray) and frames.ndim == 3 and frames.shape[2] == 3
        found = self._detector([_pixels(frame) for frame in ([frames] if is_one else frames)])
        return [{name: field.tolist() for name, field in boxes._asdict().items()} for boxes in found]


def _pixels(frame: Any) -> np.ndarray:
    """JSON's integers come as int64."""
    pixels = np.asarray(frame)
    fits = pixels.dtype.kind == "i" and ((pixels >= 0) & (pixels <= 255)).all()
    return pixels.astype(np.uint8) if fits else pixels


def _load_pyfunc(folder: str) -> _PythonFunction:
    return _PythonFunction(folder)
