"""Running trials on Ray Tune, in reused actors."""

import gc
import io
import logging
import os
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune

from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.cluster.fresh_process import Ending, ending_in_fresh_process, ending_of
from ctaod_platform.console import progress
from ctaod_platform.failures import Lost
from ctaod_platform.stages.sharing import News, run_together
from ctaod_platform.stages.trials import Trial
from ctaod_platform.store import Store
from ctaod_platform.trial_queue import TrialQueue

_REPORT_SECONDS = 3


class _Searcher(tune.search.Searcher):
    """Tune schedules. The store, not Tune's snapshot, says what is finished."""

    def __init__(self, queue: TrialQueue, bar: Any) -> None:
        super().__init__(metric="images", mode="max")
        self._queue, self._bar = queue, bar
        self._stream_references: dict[str, Any] = {}
        self._running: dict[str, list[Trial]] = {}
        self._images: dict[str, int] = {}
        self._endings: dict[str, Ending] = {}
        self.lost: str | None = None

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
        self._images[trial_id] = result["images"]
        if result["ending"]:
            self._endings[trial_id] = Ending(result["ending"], result["cause"])
        under_way = sum(images * len(self._running[each]) for each, images in self._images.items())
        self._bar.update(self._queue.finished_images + under_way - self._bar.n)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        ending, reached = self._endings.pop(trial_id, Ending("died")), self._images.pop(trial_id, 0)
        unfinished = self._queue.finish_stored(self._running.pop(trial_id))
        if ending.kind == "lost":
            self.lost = ending.cause
        elif unfinished and ending.kind == "failed":
            self._queue.fail_leader(unfinished, ending.cause)
        elif unfinished:
            self._queue.retry(unfinished, reached, ending.cause)

    def save(self, checkpoint_path: str) -> None:
        """Tune asks for a snapshot, which nothing restores."""
        Path(checkpoint_path).touch()

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Vigil(tune.Callback):
    def __init__(self, cluster: Cluster, searcher: _Searcher) -> None:
        self._cluster, self._searcher = cluster, searcher

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self._searcher.lost:
            raise Lost(self._searcher.lost)
        self._cluster.watch.look("a trial", self._cluster.capacity.trial)

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Work:
    """Opaque to Tune, which would otherwise copy and flatten a config's contents."""

    def __init__(self, trials: list[Trial], stream: Any) -> None:
        self.trials, self.stream = trials, stream


def _run_on_worker(config: dict[str, Any], store: Store, threads: int) -> None:
    work: _Work = config["work"]
    images, last_report = 0, time.monotonic()

    def tell(parted: str = "", ending: str = "", cause: str = "") -> None:
        tune.report({"images": images, "parted": parted, "ending": ending, "cause": cause})

    def report(news: News) -> None:
        nonlocal images, last_report
        images = news.images
        if news.parted or time.monotonic() - last_report > _REPORT_SECONDS:
            tell(" ".join(news.parted))
            last_report = time.monotonic()

    run = partial(run_together, work.trials, ray.get(work.stream), store)
    # One trial's failure ends neither the sweep nor this actor. A GPU counts its own peak, and keeps
    # its context and kernels for the next trial.
    on_gpu = work.trials[0].device == "cuda"
    if (ending := (ending_of if on_gpu else ending_in_fresh_process)(run, threads, report)).kind != "done":
        tell("", *ending)
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()  # for the trials that share this GPU
        torch.cuda.synchronize()  # raises if a fault has spoilt the context; Tune then drops the actor


def run_trials(queue: TrialQueue, store: Store, cluster: Cluster) -> None:
    """Until the queue has none that can start."""
    need = cluster.capacity.trial
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # it would turn Ctrl-C into a normal return
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # it reports each preemption as a failure
    trainable = tune.with_parameters(_run_on_worker, store=store, threads=need.cpus)
    with (
        progress("Trials", queue.total_images, "images") as bar,
        redirect_stdout(io.StringIO()),  # Tune prints a banner at any verbosity
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as snapshots,
    ):
        searcher = _Searcher(queue, bar)
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": need.cpus, "gpu": need.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=-1,
                max_concurrent_trials=cluster.capacity.concurrent_trials,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=Path(snapshots).name,
                storage_path=snapshots,
                callbacks=[_Vigil(cluster, searcher)],
                verbose=0,
            ),
        ).fit()
