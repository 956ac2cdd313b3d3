"""Running trials on Ray Tune, in reused actors."""

import io
import os
import time
import uuid
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune

from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.cluster.fresh_process import failure_in_fresh_process, failure_of
from ctaod_platform.console import progress
from ctaod_platform.stages.sharing import News, run_together
from ctaod_platform.stages.trials import Trial, stored_result
from ctaod_platform.store import Store
from ctaod_platform.trial_queue import TrialQueue

_REPORT_SECONDS = 3


class _Searcher(tune.search.Searcher):
    """Tune schedules and retries. The store, not Tune's snapshot, says what is finished."""

    def __init__(self, queue: TrialQueue, store: Store, bar: Any) -> None:
        super().__init__(metric="images", mode="max")
        self._queue, self._store, self._bar = queue, store, bar
        self._stream_references: dict[str, Any] = {}
        self._running: dict[str, list[Trial]] = {}
        self._images: dict[str, int] = {}
        self._errors: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if (taken := self._queue.take()) is None:
            return None if self._running else self.FINISHED  # None: ask again later
        self._running[trial_id], stream = taken
        if stream.key not in self._stream_references:
            self._stream_references[stream.key] = ray.put(stream)
        return {"work": _Work(self._running[trial_id], self._stream_references[stream.key])}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        parted, together = result["parted"].split(), self._running[trial_id]
        self._queue.put_back([trial for trial in together if trial.id in parted])
        self._running[trial_id] = [trial for trial in together if trial.id not in parted]
        self._images[trial_id] = result["images"] * len(self._running[trial_id])
        if result["error"]:
            self._errors[trial_id] = result["error"]
        self._bar.update(self._queue.finished_images + sum(self._images.values()) - self._bar.n)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self._images.pop(trial_id, None)
        cause = self._errors.pop(trial_id, "its worker process died twice, perhaps out of memory")
        unfinished = []
        for trial in self._running.pop(trial_id):
            if stored := stored_result(self._store, trial):
                self._queue.finish(trial, stored)
            else:
                unfinished.append(trial)
        # A failure is the leader's alone: the others may part from it before that.
        for trial in unfinished[:1]:
            self._queue.finish(trial, {"error": cause})
        self._queue.put_back(unfinished[1:])

    def save(self, checkpoint_path: str) -> None:
        """Tune asks for a snapshot, which nothing restores."""
        Path(checkpoint_path).touch()

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Work:
    """Opaque to Tune, which would otherwise copy and flatten a config's contents."""

    def __init__(self, trials: list[Trial], stream: Any) -> None:
        self.trials, self.stream = trials, stream


def _run_on_worker(config: dict[str, Any], store: Store, threads: int) -> None:
    work: _Work = config["work"]
    last_report = time.monotonic()

    def report(news: News) -> None:
        nonlocal last_report
        if news.parted or time.monotonic() - last_report > _REPORT_SECONDS:
            tune.report({"images": news.images, "parted": " ".join(news.parted), "error": ""})
            last_report = time.monotonic()

    run = partial(run_together, work.trials, ray.get(work.stream), store)
    # One trial's failure ends neither the sweep nor this actor. A GPU counts its own peak, and keeps
    # its context and kernels for the next trial.
    if work.trials[0].device == "cuda":
        cause = failure_of(run, threads, report)
    else:
        cause = failure_in_fresh_process(run, threads, report)
    if cause:
        tune.report({"images": 0, "parted": "", "error": cause})
    if cause and torch.cuda.is_initialized():
        # Raises after a fault that has spoilt the CUDA context; Tune then drops the actor.
        torch.cuda.synchronize()


def run_trials(queue: TrialQueue, store: Store, cluster: Cluster) -> None:
    """Until the queue has none that can start."""
    cpus, gpus = cluster.trial_resources()
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # it would turn Ctrl-C into a normal return
    scratch = f"scratch/tune-{uuid.uuid4().hex}"
    trainable = tune.with_parameters(_run_on_worker, store=store, threads=cpus)
    try:
        # Tune prints a banner at any verbosity.
        with progress("Trials", queue.total_images, "images") as bar, redirect_stdout(io.StringIO()):
            tune.Tuner(
                tune.with_resources(trainable, {"cpu": cpus, "gpu": gpus}),
                tune_config=tune.TuneConfig(
                    search_alg=_Searcher(queue, store, bar),
                    num_samples=-1,
                    max_concurrent_trials=cluster.concurrent_trials(),
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(
                    name=Path(scratch).name,
                    storage_path=store.path("scratch"),
                    storage_filesystem=store.filesystem,
                    failure_config=tune.FailureConfig(max_failures=1),
                    verbose=0,
                ),
            ).fit()
    finally:
        store.delete_folder(scratch)
