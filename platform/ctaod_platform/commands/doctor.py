"""`ctaod doctor`: whether a job could run here, as the driver and each node see it."""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial

from ctaod_core.errors import InputError
from ctaod_core.settings import parse_settings
from ctaod_dashboards.tables import table
from ctaod_platform.cluster import checkup
from ctaod_platform.cluster.checkup import Finding, findings
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.code_version import code_version
from ctaod_platform.commands import Outcome
from ctaod_platform.console import without_credentials
from ctaod_platform.failures import Unavailable
from ctaod_platform.mirror import location_of, place_of
from ctaod_platform.specs import Resources
from ctaod_platform.store import Store
from ctaod_platform.tracking import mlflow_client, tracking_uri

_DRIVER = "driver"


def execute(arguments: argparse.Namespace) -> Outcome:
    resources = parse_settings(Resources, {"wait_seconds": arguments.wait}, "--wait")
    root = os.environ.get("CTAOD_DATA")
    paths = arguments.paths or [""] * bool(root)
    datasets = [location_of(place_of(root or ".").absolute() / place_of(path)) for path in paths]
    found: list[Finding] = []
    check = "store"
    try:
        store = Store(arguments.store)
        found += findings(_DRIVER, {"tracking": partial(_tracking, store), **_dataset_checks(datasets)})
        check = "cluster"
        with Cluster(resources, store) as cluster:
            found.append(Finding(_DRIVER, check, True, _described(cluster)))
            found += _from_nodes(cluster, store, datasets)
    except (InputError, Unavailable) as error:
        found.append(Finding(_DRIVER, check, False, without_credentials(str(error))))
    rows = [[each.place, each.check, "ok" if each.ok else "FAILED", each.detail] for each in found]
    text = table(["From", "Check", "Result", "Detail"], rows) + "\n"
    return Outcome([each._asdict() for each in found], text, not all(each.ok for each in found))


def _dataset_checks(datasets: Sequence[str]) -> dict[str, Callable[[], str]]:
    return {f"data {location}": partial(checkup.dataset, location) for location in datasets}


def _tracking(store: Store) -> str:
    if "MLFLOW_TRACKING_URI" in os.environ:
        mlflow_client(store).search_experiments(max_results=1)
    return without_credentials(tracking_uri(store))


def _described(cluster: Cluster) -> str:
    kinds = "; ".join(
        f"{each.copies} x {each.cpus} CPU(s), {each.gpus} GPU(s)" for each in cluster.nodes if each.cpus
    )
    return f"{kinds}: up to {cluster.capacity.concurrent_trials} trials at a time, on {cluster.device}"


def _from_nodes(cluster: Cluster, store: Store, datasets: Sequence[str]) -> list[Finding]:
    if not cluster.address:
        cluster.start()
    cluster.await_a_worker()
    checks: dict[str, Callable[[], str]] = {
        "libraries": partial(checkup.libraries, code_version()),
        "store": partial(checkup.shared_store, store, cluster.claims.file),
        "disk": checkup.disk,
        **_dataset_checks(datasets),
    }
    if (address := without_credentials(tracking_uri(store))).startswith(("http://", "https://")):
        checks["tracking"] = partial(checkup.tracking_server, address)
    return checkup.from_each_node(checks)
