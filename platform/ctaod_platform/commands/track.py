"""`ctaod track`: every study of a store in MLflow, with stale runs mended."""

import argparse
import time

from ctaod_dashboards.tables import table
from ctaod_platform.claims import BEAT_SECONDS, Claims
from ctaod_platform.commands import Outcome
from ctaod_platform.failures import Lost, Unavailable
from ctaod_platform.records import read_summary, require_studies
from ctaod_platform.store import Store
from ctaod_platform.tracking import briefly, tracking_uri
from ctaod_platform.tracking.projection import Projection, final_status
from ctaod_platform.tracking.tracker import LOGGING_CLAIM, running_claim


def execute(arguments: argparse.Namespace) -> Outcome:
    known = require_studies(Store(arguments.store, read_only=True))
    store, rows = Store(arguments.store), []
    with Claims(store) as claims:
        for study in (each for each in reversed(known) if each["job"] != "sweep_all"):
            try:
                status, trials = _project(store, study["id"], claims)
            except Lost as error:
                status, trials = f"not logged: {error}; run its job again", 0
            rows.append({"id": study["id"], "name": study["name"], "status": status, "trials": trials})
    text = table(["Study", "Name", "Status", "Trials"], [[*map(str, row.values())] for row in rows])
    return Outcome(rows, f"{text}\n", any(row["status"].startswith("not") for row in rows))


def _project(store: Store, study_id: str, claims: Claims) -> tuple[str, int]:
    is_running = claims.is_held_by_a_live_job(running_claim(study_id))
    while not claims.take([LOGGING_CLAIM]):
        time.sleep(BEAT_SECONDS)
    try:
        summary = read_summary(store, study_id)
        status = "RUNNING" if is_running else final_status(summary)
        return status, sum(1 for _ in Projection(store, summary).updates(summary, status))
    except (Lost, Unavailable):
        raise
    except Exception as error:  # MLflow, its database driver and its HTTP client raise their own.
        raise Unavailable(f"MLflow at {tracking_uri(store)} cannot be written: {briefly(error)}") from None
    finally:
        claims.release([LOGGING_CLAIM])
