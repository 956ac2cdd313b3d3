"""One study in MLflow: a parent run, and a child for each trial."""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ctaod_dashboards.records import Summary
from ctaod_dashboards.tradeoff import Trial, place_of, trial_label
from ctaod_dashboards.view import StudyView
from ctaod_platform.records import StoreRecords, study_file
from ctaod_platform.store import Store
from ctaod_platform.tracking import local_folder, mlflow_client, tracking_uri
from ctaod_platform.tracking.curves import Curves, stream_curves, training_curves
from ctaod_platform.tracking.views import saved_view

_RUN_STATUS = {"finished": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
_LONGEST_DESCRIPTION, _LONGEST_TAG = 4800, 4000  # servers refuse longer tags


class Projection:
    """Reads what MLflow has, and then adds only what is missing. After an error, make a new one.

    Nobody else may be logging this study meanwhile.
    """

    def __init__(self, store: Store, summary: Summary) -> None:
        self._store, self._client = store, mlflow_client(store)
        data = "synthetic" if summary["synthetic"] else "real"
        self._tags = {"job": summary["job"], "data": data, "ctaod.study": summary["id"]}
        self._experiment = self._experiment_named(summary["name"])
        self._runs: dict[str | None, Any] = {}  # by trial; the parent has none
        for run in self._existing(summary["id"]):
            trial = run.data.tags.get("ctaod.trial")
            if trial in self._runs or (trial and run.info.status == "RUNNING"):  # doubled, or half written
                self._client.delete_run(run.info.run_id)
            else:
                self._runs[trial] = run
        parent = self._runs.pop(None, None) or self._client.create_run(
            self._experiment, tags=self._tags, run_name=summary["name"]
        )
        self._parent, self._status = parent.info.run_id, parent.info.status
        self._report, self._metrics = parent.data.tags.get("ctaod.report"), set(parent.data.metrics)
        self._logged = {trial: (run.info.run_id, dict(run.data.tags)) for trial, run in self._runs.items()}
        if not parent.data.params:
            self._log(self._parent, params=dict(_flattened(summary["config"])))
        self._view: tuple[str, ...] | None = None

    def updates(self, summary: Summary, status: str) -> Iterator[None]:
        """Brings MLflow up to the summary, pausing after each trial. `status` is the parent's."""
        self._save_view(summary)
        streams = {stream["name"]: stream for stream in summary["streams"]}
        for trial in summary["trials"]:
            if trial["status"] in _RUN_STATUS:
                self._log_trial(trial, streams[place_of(trial)], summary["kind"])
                yield
        if not summary["running"] and summary["digest"] != self._report:
            self._log_outcome(summary)
        self.set_status(status)

    def place_of(self, trial_id: str) -> tuple[str, str]:
        """The experiment and the run."""
        return self._experiment, self._logged[trial_id][0]

    def set_status(self, status: str) -> None:
        if status != self._status:
            setter = self._client.update_run if status == "RUNNING" else self._client.set_terminated
            setter(self._parent, status)
            self._status = status

    def _experiment_named(self, name: str) -> str:
        artifacts = None
        if tracking_uri(self._store).startswith("sqlite:"):  # else they would go to the working folder
            artifacts = (local_folder(self._store) / "mlflow-artifacts").as_uri()
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # opens on the table of runs
            return str(self._client.create_experiment(name, artifacts, kind))
        if experiment.lifecycle_stage == "deleted":  # its name cannot be used for a new one
            self._client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _existing(self, study_id: str) -> list[Any]:
        """The oldest first."""
        runs: list[Any] = []
        token, condition = None, f"tags.`ctaod.study` = '{study_id}'"
        while True:
            runs += (page := self._client.search_runs([self._experiment], condition, page_token=token))
            if not (token := page.token):
                return runs[::-1]

    def _save_view(self, summary: Summary) -> None:
        searched = summary["config"].get("search", ())
        varied = tuple(dict.fromkeys([*searched, *(n for each in summary["trials"] for n in each["varied"])]))
        if varied != self._view:
            tag = saved_view(summary["id"], summary["job"], summary["kind"], varied)
            self._client.set_experiment_tag(self._experiment, *tag)
            self._view = varied

    def _log_trial(self, trial: Trial, stream: Mapping[str, Any], kind: str) -> None:
        own = {"mlflow.parentRunId": self._parent}
        own |= {key: trial[key][:_LONGEST_TAG] for key in ("status", "error", "pruned") if key in trial}
        run, tags = self._logged.get(trial["id"], (None, {}))
        if not own.items() <= tags.items():
            if run:
                self._client.delete_run(run)
            run, tags = self._logged[trial["id"]] = self._create_child(trial, stream, kind, own), own
        if (warning := "; ".join(trial.get("warnings", ()))) and warning != tags.get("warning"):
            self._log(str(run), tags={"warning": warning})
            tags["warning"] = warning

    def _create_child(self, trial: Trial, stream: Mapping[str, Any], kind: str, own: dict[str, str]) -> str:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        points = [(metric, value, 0) for metric, value in trial["metrics"].items()]
        if trial["status"] == "finished" and kind == "splits":
            points += training_curves(self._store, trial["training"], "train")
        elif trial["status"] == "finished":
            points += stream_curves(self._store, trial["id"])
        about = {key: value for key, value in stream.items() if key not in ("name", "key")}
        tags = {key: str(value)[:_LONGEST_TAG] for key, value in (about | trial.get("run", {})).items()}
        # It is logged when it has ended, so this makes MLflow's duration that of its stream.
        started = int(1000 * (time.time() - sum(domain["seconds"] for domain in trial.get("domains", ()))))
        tags = self._tags | tags | own | {"ctaod.trial": trial["id"]}
        run: str = self._client.create_run(self._experiment, started, tags, trial_label(trial)).info.run_id
        self._log(run, points, trial["params"])
        data = Dataset(stream["name"], stream["key"], "local", json.dumps({"uri": stream["dataset"]}))
        self._client.log_inputs(run, [DatasetInput(data, [InputTag("mlflow.data.context", stream["role"])])])
        self._client.set_terminated(run, _RUN_STATUS[trial["status"]])
        return run

    def _log_outcome(self, summary: Summary) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name in summary["files"]:
                (path := Path(folder, name)).parent.mkdir(exist_ok=True)
                path.write_bytes(self._store.read(study_file(summary["id"], name)))
            self._client.log_artifacts(self._parent, folder)
        view = StudyView(summary, StoreRecords(self._store))
        metrics, tags = view.headline()
        answer = "\n\n".join(filter(None, [view.state, *(each.markdown() for each in view.answers)]))
        text = f"{answer[:_LONGEST_DESCRIPTION]}\n\nThe whole report is `report.html`, under Artifacts."
        tags |= {"selection": summary["selection"], "mlflow.note.content": text}
        points = [point for point in self._training(summary) if point[0] not in self._metrics]
        self._log(self._parent, points + [(name, value, 0) for name, value in metrics.items()], tags=tags)
        self._log(self._parent, tags={"ctaod.report": summary["digest"]})
        self._report = summary["digest"]

    def _training(self, summary: Summary) -> Iterator[tuple[str, float, int]]:
        """Of the models that the study's trials share. A trial on a split has its own."""
        trials = summary["trials"] if summary["kind"] == "streams" else []
        models = {each["training"]: each["params"]["detector"] for each in trials if each["training"]}
        for record, name in models.items():
            if self._store.exists(record):
                prefix = "train" if len(models) == 1 else f"train/{name}-{Path(record).parent.name[:6]}"
                yield from training_curves(self._store, record, prefix)

    def _log(
        self,
        run: str,
        points: Curves | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        self._client.log_batch(
            run,
            [Metric(name, value, now, step) for name, value, step in points or ()],
            [Param(name, str(value)) for name, value in (params or {}).items()],
            [RunTag(name, value) for name, value in (tags or {}).items()],
        )


def final_status(summary: Summary) -> str:
    """Of the parent run, once no job works on the study."""
    if "error" in summary or any(trial["status"] == "failed" for trial in summary["trials"]):
        return "FAILED"
    return "KILLED" if summary["running"] else "FINISHED"


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under the dotted keys that `--set` takes."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and not key.endswith("class_map"):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}".lstrip("."))
    elif value not in (None, {}):
        yield key, value
