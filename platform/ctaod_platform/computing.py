"""Building what studies lack, and running their trials, side by side on one cluster.

Training and trials take turns. A Tune trial that started Ray Train itself would hold resources that its
workers wait for, and would leak theirs when it was stopped.
"""

from collections.abc import Sequence

from ctaod_core.errors import InputError
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.cluster.tasks import build_shards, build_statistics
from ctaod_platform.cluster.training import train_models
from ctaod_platform.cluster.tuning import run_trials
from ctaod_platform.study import Study
from ctaod_platform.trial_queue import TrialQueue

_WAVES = 4  # of trainings between turns of trials, so that results come in while a long study runs


def compute(studies: Sequence[Study], cluster: Cluster) -> None:
    plans, store = [study.plan for study in studies], studies[0].plan.store
    failed: dict[str, str] = {}  # by model
    queue = TrialQueue(studies, failed)
    cluster.start()
    if shards := {shard.name: shard for plan in plans for shard in plan.missing_shards()}:
        build_shards(list(shards.values()), store)
    while True:
        is_done = queue.is_done()  # first, since a sampler's next round adds trainings
        missing = {each.model.key: each for plan in plans for each in plan.missing_trainings()}
        trainings = [training for key, training in missing.items() if key not in failed]
        if is_done and not trainings:
            return
        failed |= train_models(trainings[: _WAVES * cluster.concurrent_trials()], store, cluster)
        if failed and sum(len(plan.trainings) for plan in plans) == 1:
            raise InputError(*failed.values())
        statistics = {
            stage.name: stage
            for plan in plans
            for stage in plan.missing_statistics()
            if stage.model.is_in(store)
        }
        if statistics:
            build_statistics(list(statistics.values()), store, cluster)
        if queue.peek():
            run_trials(queue, store, cluster)
