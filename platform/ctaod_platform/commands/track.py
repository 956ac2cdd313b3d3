"""`ctaod track`: every study of a store in MLflow, with stale runs mended."""

import argparse

from ctaod_dashboards.tables import table
from ctaod_platform.claims import Claims
from ctaod_platform.commands import Outcome
from ctaod_platform.failures import Lost
from ctaod_platform.records import require_studies
from ctaod_platform.store import Store
from ctaod_platform.tracking.mending import mended


def execute(arguments: argparse.Namespace) -> Outcome:
    known = require_studies(Store(arguments.store, read_only=True))
    store, rows = Store(arguments.store), []
    with Claims(store) as claims:
        for study in (each for each in reversed(known) if each["job"] != "sweep_all"):
            try:
                with mended(store, study["id"], claims) as outcome:
                    _, status, trials = outcome
            except Lost as error:
                status, trials = f"not logged: {error}; run its job again", 0
            rows.append({"id": study["id"], "name": study["name"], "status": status, "trials": trials})
    text = table(["Study", "Name", "Status", "Trials"], [[*map(str, row.values())] for row in rows])
    return Outcome(rows, f"{text}\n", any(row["status"].startswith("not") for row in rows))
