"""Keeping MLflow up to date while a job runs, from a thread that no trial waits for."""

import threading
import time
from contextlib import AbstractContextManager
from typing import Self

from ctaod_dashboards.records import Summary
from ctaod_dashboards.tradeoff import Trial
from ctaod_platform.claims import Claims
from ctaod_platform.console import note
from ctaod_platform.store import Store
from ctaod_platform.tracking import briefly
from ctaod_platform.tracking.projection import Projection, final_status

RETRY_SECONDS = 5
_SECONDS_WHEN_STOPPED = 3
_SECONDS_WITHOUT_PROGRESS = 90
# Also keeps two jobs from creating a new SQLite file's tables at once, which fails.
LOGGING_CLAIM = "mlflow"


def running_claim(study_id: str) -> str:
    return f"running-{study_id}"


class Tracker(AbstractContextManager["Tracker"]):
    """While MLflow is away it keeps trying, and then fills in all that is missing."""

    def __init__(self, store: Store, claims: Claims) -> None:
        self._store, self._claims = store, claims
        self._summaries: dict[str, Summary] = {}
        self._projections: dict[str, Projection] = {}
        self._changed, self._ending = threading.Event(), threading.Event()
        self._cut_short: str | None = None  # the parents' status, if the job did not reach its end
        self._progressed = time.monotonic()
        self._is_away = self._is_complete = False
        self._thread = threading.Thread(target=self._keep_logging, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def follow(self, summary: Summary) -> None:
        """A study as it starts, and again when it has ended."""
        self._claims.announce(running_claim(summary["id"]))
        self._summaries[summary["id"]] = {**summary, "trials": list(summary["trials"])}
        self._changed.set()

    def add(self, study_id: str, trial: Trial) -> None:
        self._summaries[study_id]["trials"].append(trial)
        self._changed.set()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind:
            self._cut_short = "FAILED" if issubclass(kind, Exception) else "KILLED"
        self._progressed = time.monotonic()
        self._ending.set()
        self._changed.set()
        patience = _SECONDS_WHEN_STOPPED if self._cut_short == "KILLED" else _SECONDS_WITHOUT_PROGRESS
        while self._thread.is_alive() and time.monotonic() - self._progressed < patience:
            self._thread.join(0.05)
        if not self._is_complete:
            note(f"MLflow is not up to date; to fill it in: ctaod track --store {self._store.uri()}")

    def _keep_logging(self) -> None:
        while self._changed.wait():
            self._changed.clear()
            is_last = self._ending.is_set()
            try:
                if not self._log_all(is_last):
                    self._changed.set()
                    time.sleep(1)
                    continue
                self._is_away, self._is_complete = False, is_last
            except Exception as error:  # MLflow, its database driver and its HTTP client raise their own.
                if not self._is_away:
                    note(f"MLflow cannot be written ({briefly(error)}); the job goes on")
                # What failed may have been a connection from before the server's restart.
                is_last &= not self._projections
                self._is_away, self._projections = True, {}
                self._ending.wait(RETRY_SECONDS)
                self._changed.set()
            if is_last:
                return

    def _log_all(self, is_last: bool) -> bool:
        """False if it is another job's turn."""
        if not self._claims.take([LOGGING_CLAIM]):
            return False
        try:
            for study, summary in list(self._summaries.items()):
                if study not in self._projections or self._claims.has_met_others:
                    self._projections[study] = Projection(self._store, summary)
                status = (self._cut_short or final_status(summary)) if is_last else "RUNNING"
                for _ in self._projections[study].updates(summary, status):
                    if self._cut_short == "KILLED":
                        self._projections[study].set_status("KILLED")
                        raise InterruptedError("stopped")
                    self._progressed = time.monotonic()
        finally:
            self._claims.release([LOGGING_CLAIM])
        return True
