"""How much a setting gains over another, and how sure that is."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from ctaod_core.metrics.bootstrap import bootstrap_scores, gain_of
from ctaod_platform.console import progress
from ctaod_platform.search import Search
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.trials import Trial, read_predictions
from ctaod_platform.staging import Stages

_MAX_THREADS = 8  # each holds a domain's matches


def gain_over_direct(trials: Sequence[Trial], search: Search, plan: Stages) -> dict[str, float] | None:
    """`trials` are one setting's, finished. None if Direct-Test has no result to set beside each."""
    direct = {
        (each.stream, each.seed, each.run): each
        for each in search.trials.values()
        if each.method == "direct" and search.all_finished([each])
    }
    others = [other for each in trials if (other := direct.get((each.stream, each.seed, each.run)))]
    if len(others) < len(trials) or trials[0].method == "direct":
        return None
    return paired_gain(trials, others, plan)


def paired_gain(trials: Sequence[Trial], others: Sequence[Trial], plan: Stages) -> dict[str, float]:
    """The mean difference in mAP between each trial and its counterpart on the same images."""
    pairs = zip(trials, others, strict=True)
    return gain_of(
        np.mean([_draws(ours, plan) - _draws(theirs, plan) for ours, theirs in pairs], 0)
    )._asdict()


def _draws(trial: Trial, plan: Stages) -> NDArray[np.float64]:
    """The trial's mAP in each bootstrap draw."""
    store, stream, name = plan.store, plan.streams[trial.stream], f"draws/{stage_key('draws', trial.id)}.json"

    def of_domain(position: int) -> NDArray[np.float64]:
        predictions = read_predictions(store, trial.id, position)
        return bootstrap_scores(stream.domains[position].dataset, predictions, stream.metric)

    if not store.exists(name):
        labelled = [
            n for n, domain in enumerate(trial.reported(stream)) if not domain.dataset.objects.ignore.all()
        ]
        scores = []
        with (
            ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool,
            progress(f"Bootstrap on {stream.name}", len(labelled), "domains") as bar,
        ):
            for own in pool.map(of_domain, labelled):
                scores.append(own)
                bar.update()
        store.write_json(name, np.mean(scores, 0).tolist())
    return np.array(store.read_json(name))
