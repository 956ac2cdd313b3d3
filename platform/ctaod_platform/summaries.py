"""Writing a study into the store: its summary while it runs, and at its end all the files made from that."""

import time

from ctaod_core.hashing import content_key
from ctaod_dashboards.collapse import warnings_of
from ctaod_dashboards.figure_data import figure_tables
from ctaod_dashboards.page import paper_files, render_page
from ctaod_dashboards.view import StudyView
from ctaod_platform.adapt_command import adapt_command
from ctaod_platform.code_version import code_version
from ctaod_platform.optuna_journal import journal_of
from ctaod_platform.records import StoreRecords, study_file
from ctaod_platform.stages.samples import kept_truth, samples_of
from ctaod_platform.store import Store, if_stored
from ctaod_platform.study import Study, Summary

_SECONDS_BETWEEN_WRITES = 20


def note_start(store: Store, study_id: str, name: str, job: str) -> None:
    store.write_json(
        study_file(study_id, "study.json"), {"id": study_id, "name": name, "job": job, "started": time.time()}
    )


class SummaryWriter:
    def __init__(self, study: Study) -> None:
        self._study, self._store, self._written = study, study.plan.store, -float("inf")
        self._streams = [
            study.plan.describe(name)
            | {"key": stream.key, "role": "validation" if name in study.validation else "reported"}
            for name, stream in study.plan.streams.items()
        ]
        streams = study.plan.streams if study.kind == "streams" else {}
        self._truth = {name: kept_truth(stream, self._store) for name, stream in streams.items()}
        if not self._store.exists(self._file("summary.json")):
            self.write_progress()
        note_start(self._store, study.id, study.plan.spec.name, study.job)

    def write_progress(self) -> None:
        """A reader finds the results that have come in since then by itself."""
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self._store.write_json(self._file("summary.json"), self.summary(running=True))
            self._written = time.monotonic()

    def write_failure(self, cause: str) -> None:
        self._store.write_json(self._file("summary.json"), self.summary(running=True) | {"error": cause})

    def write_report(self) -> tuple[Summary, StudyView]:
        """Of a study whose search is done. Files that would come out the same are left as they are."""
        study, store = self._study, self._store
        summary = self.summary(running=False) | study.conclude(study.search)
        view = StudyView(summary, StoreRecords(store))
        results = [{**trial, "cached": None} for trial in summary["trials"]]
        summary["digest"] = content_key(summary | {"trials": results}, code_version())
        earlier = if_stored(store.read_json, self._file("summary.json")) or {}
        if earlier.get("digest") == summary["digest"] and all(
            store.exists(self._file(name)) for name in (*earlier["files"], "samples.json")
        ):
            return summary | {"files": earlier["files"]}, view

        reported = [stream for name, stream in study.plan.streams.items() if name not in study.validation]
        store.write_json(
            self._file("samples.json"), {"samples": samples_of(reported, study.plan.shards, store)}
        )
        files = {
            "report.html": render_page(summary["name"], [view]).encode(),
            "report.md": view.markdown().encode(),
            "optuna.log": journal_of(summary),
            **dict(paper_files(view)),
        }
        for name, content in files.items():
            store.write(self._file(name), content)
        for folder in ("figures", "tables"):
            for name in store.files_under(self._file(folder)).keys() - map(self._file, files):
                store.delete(name)
        for name, table in figure_tables(summary, view.records):
            store.write_csv(self._file(name), table)
        summary["files"] = list(files)
        store.write_json(self._file("summary.json"), summary)
        return summary, view

    def _file(self, name: str) -> str:
        return study_file(self._study.id, name)

    def summary(self, *, running: bool) -> Summary:
        study, plan, search = self._study, self._study.plan, self._study.search
        trials = search.trials | ({trial.id: trial for trial in study.known_trials} if running else {})
        rows: list[Summary] = [
            search.row(trial)
            | {
                "command": adapt_command(
                    trial, plan.sources_of(trial.stream), plan.datasets.location, self._store
                )
            }
            for trial in trials.values()
        ]
        direct = [row for row in rows if row["params"].get("method") == "direct"]
        return {
            "name": plan.spec.name,
            "job": study.job,
            "id": study.id,
            "kind": study.kind,
            "running": running,
            "synthetic": plan.synthetic,
            "selection": study.selection,
            "report": self._store.uri(self._file("report.html")),
            "config": plan.spec.plain(),
            "unmatched_classes": plan.datasets.unmatched,
            "streams": self._streams,
            "truth": self._truth,
            "trials": [row | {"warnings": warnings_of(row, direct)} for row in rows],
        }
