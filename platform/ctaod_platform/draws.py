"""A trial's mAP in each bootstrap draw of its images, computed once."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from ctaod_core.data.dataset import Dataset
from ctaod_core.metrics.bootstrap import bootstrap_scores
from ctaod_platform.console import progress
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.trial_files import read_predictions
from ctaod_platform.store import Store, if_stored

_MAX_THREADS = 8  # each holds a domain's matches


def draws_of(store: Store, trial_id: str, domains: Iterable[Dataset], metric: str) -> NDArray[np.float64]:
    """`domains` are the first of the trial's stream. They are not read if the store has the draws."""
    if stored := if_stored(store.read_json, name := f"draws/{stage_key('draws', trial_id)}.json"):
        return np.array(stored["mAP"])
    labelled = {position: own for position, own in enumerate(domains) if not own.objects.ignore.all()}

    def of_domain(position: int) -> NDArray[np.float64]:
        return bootstrap_scores(labelled[position], read_predictions(store, trial_id, position), metric)

    scores = []
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool,
        progress("Bootstrap", len(labelled), "domains") as bar,
    ):
        for own in pool.map(of_domain, labelled):
            scores.append(own)
            bar.update()
    draws: NDArray[np.float64] = np.mean(scores, 0)
    store.write_json(name, {"mAP": draws.tolist()})
    return draws
