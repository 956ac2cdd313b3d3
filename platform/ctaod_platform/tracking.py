"""MLflow as a projection of the store: a parent run per study, a child per trial."""

from __future__ import annotations

import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctaod_dashboards.tradeoff import trial_label
from ctaod_platform.console import note
from ctaod_platform.records import study_file
from ctaod_platform.store import Store, data_directory

if TYPE_CHECKING:  # `ctaod ui` should not wait for PyTorch
    from mlflow import MlflowClient

    from ctaod_platform.stages.models import Curves

_RUN_STATUS = {"finished": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
_LONGEST_DESCRIPTION = 4800  # servers refuse longer tags
_QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # By default one call to a dead server blocks for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
# One thread for all studies: several that opened a new SQLite file at once would fail to create its tables.
_LOGGING = ThreadPoolExecutor(1)


def local_folder(store: Store) -> Path:
    return Path(store.root) if store.is_local else data_directory()


def tracking_uri(store: Store) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local_folder(store) / 'mlflow.db'}"


def mlflow_client(store: Store) -> MlflowClient:
    """It also quietens the MLflow of any process that this one starts."""
    for name, value in _QUIET_MLFLOW.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return MlflowClient(tracking_uri(store))


class Tracker(AbstractContextManager["Tracker"]):
    """Logs from one background thread, so that trials never wait for MLflow.

    Runs are found again by their tags: running a study twice adds only what is missing.
    """

    def __init__(
        self, store: Store, name: str, study_id: str, params: Mapping[str, Any], tags: Mapping[str, str]
    ) -> None:
        self._store, self._tags = store, dict(tags)
        self._broken = False
        self._status = "FINISHED"
        self._submit(self._open, name, study_id, params)

    def log_trial(
        self, row: Mapping[str, Any], curves: Callable[[], Curves], stream: Mapping[str, str], digest: str
    ) -> None:
        """`row` is an entry of a study's `trials`. `stream` and `digest` are of its data."""
        if row["status"] == "failed":
            self._status = "FAILED"
        self._submit(self._log_trial, row, curves, stream, digest)

    def save_view(self, key: str, value: str) -> None:
        self._submit(lambda: self._client.set_experiment_tag(self._experiment, key, value))

    def log_warnings(self, trial_id: str, warnings: list[str]) -> None:
        if warnings:
            self._submit(
                lambda: self._log(self._children[trial_id].run_id, {}, [], {"warning": "; ".join(warnings)})
            )

    def log_training(self, curves: Curves) -> None:
        self._submit(self._log_training, curves)

    def log_outcome(
        self,
        summary: Mapping[str, Any],
        description: str,
        metrics: Mapping[str, float],
        tags: Mapping[str, str],
    ) -> None:
        """With the study's files. `description` is Markdown."""
        self._submit(self._log_outcome, summary, description, metrics, tags)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        status = self._status if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED"
        self._submit(lambda: self._client.set_terminated(self._parent, status))
        _LOGGING.submit(lambda: None).result()

    def _submit(self, action: Callable[..., object], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                if not self._broken:
                    action(*arguments)
            except Exception as error:  # Results are in the store; the next run logs them.
                self._broken = True
                cause = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))[:300]
                note(f"MLflow cannot be written ({cause}); run the job again to log its stored results")

        _LOGGING.submit(guarded)

    def _open(self, name: str, study_id: str, params: Mapping[str, Any]) -> None:
        uri, artifacts = tracking_uri(self._store), None
        if uri.startswith("sqlite:"):  # else MLflow would put artifacts in the working folder
            (folder := local_folder(self._store) / "mlflow-artifacts").mkdir(parents=True, exist_ok=True)
            artifacts = folder.as_uri()
        self._client = client = mlflow_client(self._store)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # opens on the table of runs
            self._experiment = client.create_experiment(name, artifacts, kind)
        else:
            self._experiment = experiment.experiment_id
            if experiment.lifecycle_stage == "deleted":  # its name cannot be used for a new one
                client.restore_experiment(self._experiment)

        self._tags["ctaod.study"] = study_id
        runs = {
            run.data.tags.get("ctaod.trial"): run for run in self._runs(f"tags.`ctaod.study` = '{study_id}'")
        }
        self._children = {trial: run.info for trial, run in runs.items() if trial}
        if None in runs:
            self._parent, self._earlier_metrics = runs[None].info.run_id, set(runs[None].data.metrics)
            self._earlier_report = runs[None].data.tags.get("ctaod.report")
            client.update_run(self._parent, "RUNNING")
        else:
            self._parent = client.create_run(self._experiment, tags=self._tags, run_name=name).info.run_id
            self._earlier_metrics, self._earlier_report = set(), None
            self._log(self._parent, params, [], {})

    def _runs(self, condition: str) -> Iterator[Any]:
        token = None
        while True:
            page = self._client.search_runs([self._experiment], condition, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _log_trial(
        self, row: Mapping[str, Any], curves: Callable[[], Curves], stream: Mapping[str, str], digest: str
    ) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        if earlier := self._children.get(row["id"]):
            if earlier.status == _RUN_STATUS[row["status"]] != "FAILED":
                return
            self._client.delete_run(earlier.run_id)
        params, name = row["params"], trial_label(row)
        tags = {key: value for key, value in stream.items() if key != "name"}
        own = {"mlflow.parentRunId": self._parent, "ctaod.trial": row["id"], **tags, **row.get("run", {})}
        finished = row["status"] == "finished"
        own |= {key: row[key] for key in ("status", "error", "pruned") if key in row}
        own = {key: value[:4000] for key, value in own.items()}
        # It is logged when it has ended, so this makes MLflow's duration that of its stream.
        started = int(1000 * (time.time() - sum(domain["seconds"] for domain in row.get("domains", ()))))
        self._children[row["id"]] = self._client.create_run(
            self._experiment, started, self._tags | own, name
        ).info
        run = self._children[row["id"]].run_id
        points = [(metric, value, 0) for metric, value in row["metrics"].items()]
        self._log(run, params, points + (curves() if finished else []), {})
        data = Dataset(stream["name"], digest, "local", json.dumps({"uri": stream["dataset"]}))
        self._client.log_inputs(run, [DatasetInput(data, [InputTag("mlflow.data.context", stream["role"])])])
        self._client.set_terminated(run, _RUN_STATUS[row["status"]])

    def _log_outcome(
        self,
        summary: Mapping[str, Any],
        description: str,
        metrics: Mapping[str, float],
        tags: Mapping[str, str],
    ) -> None:
        if summary["digest"] == self._earlier_report:
            return
        with tempfile.TemporaryDirectory() as folder:
            for name in summary["files"]:
                (path := Path(folder, name)).parent.mkdir(exist_ok=True)
                path.write_bytes(self._store.read(study_file(summary["id"], name)))
            self._client.log_artifacts(self._parent, folder)
        text = f"{description[:_LONGEST_DESCRIPTION]}\n\nThe whole report is `report.html`, under Artifacts."
        own = {**tags, "mlflow.note.content": text, "ctaod.report": summary["digest"]}
        self._log(self._parent, {}, [(name, value, 0) for name, value in metrics.items()], own)

    def _log_training(self, curves: Curves) -> None:
        self._log(self._parent, {}, [point for point in curves if point[0] not in self._earlier_metrics], {})

    def _log(
        self,
        run: str,
        params: Mapping[str, Any],
        points: Curves,
        tags: Mapping[str, str],
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        self._client.log_batch(
            run,
            [Metric(name, value, now, step) for name, value, step in points],
            [Param(name, str(value)) for name, value in params.items()],
            [RunTag(name, value) for name, value in tags.items()],
        )
