"""`ctaod ui`: MLflow's server on loopback, and links to the latest studies' comparisons."""

import argparse
import os
import sys
from collections.abc import Iterator

from ctaod_core.errors import InputError
from ctaod_platform.commands import Outcome
from ctaod_platform.console import note, without_credentials
from ctaod_platform.records import stored_studies
from ctaod_platform.store import Store
from ctaod_platform.tracking import local_folder, mlflow_client, tracking_uri
from ctaod_platform.tracking.views import view_link

_LINKS = 5


def execute(arguments: argparse.Namespace) -> Outcome:
    store = Store(arguments.store, read_only=True)
    uri = tracking_uri(store)
    if uri.startswith(("http://", "https://")):
        note(f"Runs go to the MLflow server in MLFLOW_TRACKING_URI: {(address := without_credentials(uri))}")
        return Outcome(None, "".join(comparison_links(store, address.rstrip("/"))))
    if "MLFLOW_TRACKING_URI" not in os.environ and not (local_folder(store) / "mlflow.db").exists():
        raise InputError(
            f"{store.uri()}: no job has run in this store yet; run one, or name another with --store"
        )
    address = f"http://127.0.0.1:{arguments.port}"
    note(f"{''.join(comparison_links(store, address))}Starting MLflow at {address}; Ctrl-C stops it")
    os.environ["MLFLOW_BACKEND_STORE_URI"] = uri  # not an argument, since it may hold a password
    options = ["--host", "127.0.0.1", "--port", str(arguments.port), "--workers", "1", "--no-serve-artifacts"]
    artifacts = ["--default-artifact-root", (local_folder(store) / "mlflow-artifacts").as_uri()]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *options, *artifacts])


def comparison_links(store: Store, address: str) -> Iterator[str]:
    """Each opens a study's trials, the best first, with the columns that tell them apart."""
    from mlflow.exceptions import MlflowException

    client = mlflow_client(store)
    for study in [each for each in stored_studies(store) if each["job"] != "sweep_all"][:_LINKS]:
        try:
            experiment = client.get_experiment_by_name(study["name"])
        except MlflowException as error:
            raise InputError(f"MLflow at {address} does not answer ({error.error_code})") from None
        if experiment:
            yield f"{study['name']}:\n  {view_link(address, experiment.experiment_id, study['id'])}\n"
