"""Bringing a stored study's runs up to date, outside its job."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ctaod_platform.claims import BEAT_SECONDS, Claims
from ctaod_platform.failures import Lost, Unavailable
from ctaod_platform.records import read_summary
from ctaod_platform.store import Store
from ctaod_platform.tracking import briefly, tracking_uri
from ctaod_platform.tracking.projection import Projection, final_status
from ctaod_platform.tracking.tracker import LOGGING_CLAIM, running_claim


@contextmanager
def mended(store: Store, study_id: str, claims: Claims) -> Iterator[tuple[Projection, str, int]]:
    """With the parent's status and the number of trials. No job logs until the block ends."""
    is_running = claims.is_held_by_a_live_job(running_claim(study_id))
    while not claims.take([LOGGING_CLAIM]):
        time.sleep(BEAT_SECONDS)
    try:
        summary = read_summary(store, study_id)
        status, projection = "RUNNING" if is_running else final_status(summary), Projection(store, summary)
        yield projection, status, sum(1 for _ in projection.updates(summary, status))
    except (Lost, Unavailable):
        raise
    except Exception as error:  # MLflow, its database driver and its HTTP client raise their own.
        raise Unavailable(f"MLflow at {tracking_uri(store)} cannot be written: {briefly(error)}") from None
    finally:
        claims.release([LOGGING_CLAIM])
