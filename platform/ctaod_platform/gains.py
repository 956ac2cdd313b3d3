"""How much a setting gains over another, and how sure that is."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ctaod_core.metrics.bootstrap import paired_gain_of
from ctaod_platform.draws import draws_of
from ctaod_platform.search import Search
from ctaod_platform.stages.trials import Trial
from ctaod_platform.staging import Stages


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

    def draws(trial: Trial) -> NDArray[np.float64]:
        stream = plan.streams[trial.stream]
        return draws_of(
            plan.store, trial.id, (each.dataset for each in trial.reported(stream)), stream.metric
        )

    return paired_gain_of([*map(draws, trials)], [*map(draws, others)])._asdict()
