"""`ctaod ui`: MLflow's server on loopback, and links to the latest studies' comparisons."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from urllib.parse import quote, urlencode

from ctaod_core.errors import InputError
from ctaod_platform.commands import Outcome
from ctaod_platform.console import note
from ctaod_platform.records import read_summary, stored_studies
from ctaod_platform.store import Store
from ctaod_platform.tracking import local_folder, mlflow_client, tracking_uri

_LINKS = 5
_METRICS = {
    "streams": ("mAP", "fps", "update_share", "peak_memory_mb"),
    "splits": ("mAP", "held_out_mAP", "miss_rate", "fps", "peak_memory_mb"),
}


def execute(arguments: argparse.Namespace) -> Outcome:
    store = Store(arguments.store, read_only=True)
    uri = tracking_uri(store)
    if uri.startswith(("http://", "https://")):
        note(
            f"Runs go to the MLflow server in MLFLOW_TRACKING_URI: {(address := re.sub(r'//.*@', '//', uri))}"
        )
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
            summary = read_summary(store, study["id"])
            varied = dict.fromkeys(name for trial in summary["trials"] for name in trial["varied"])
            columns = [f"metrics.`{name}`" for name in _METRICS[summary["kind"]]]
            columns += [f"params.`{name}`" for name in (summary["kind"].removesuffix("s"), *varied)]
            query = {
                "searchFilter": f"tags.`ctaod.study` = '{study['id']}' and tags.role != ''",
                "orderByKey": "metrics.`mAP`",
                "orderByAsc": "false",
                "selectedColumns": ",".join(columns),
                "compareRunsMode": "TABLE",
            }
            place = f"{address}/#/experiments/{experiment.experiment_id}/runs"
            yield f"{study['name']}:\n  {place}?{urlencode(query, quote_via=quote)}\n"
