"""MLflow as a projection of the store. Nothing here needs PyTorch or Ray."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ctaod_platform.console import without_credentials
from ctaod_platform.filesystems import data_directory
from ctaod_platform.store import Store

if TYPE_CHECKING:
    from mlflow import MlflowClient

_QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # By default one call to a dead server blocks for four minutes, and a repeated one can make a second run.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


def local_folder(store: Store) -> Path:
    return Path(store.root) if store.is_local else data_directory()


def tracking_uri(store: Store) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local_folder(store) / 'mlflow.db'}"


def mlflow_client(store: Store) -> MlflowClient:
    """It also quietens the MLflow of any process that this one starts."""
    for name, value in _QUIET_MLFLOW.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # its messages may hold the address's password
    return MlflowClient(tracking_uri(store))


def briefly(error: BaseException) -> str:
    return without_credentials(" ".join(str(error).split()))[:300]
