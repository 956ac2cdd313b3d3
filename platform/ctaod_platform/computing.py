"""Building what studies lack, and running their trials, side by side on one cluster.

Training and trials take turns. A Tune trial that started Ray Train itself would hold resources that its
workers wait for, and would leak theirs when it was stopped.
"""

import time
from collections.abc import Container, Sequence

from ctaod_core.errors import InputError
from ctaod_platform.claims import BEAT_SECONDS
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.cluster.tasks import build_shards, build_statistics
from ctaod_platform.cluster.training import train_models
from ctaod_platform.cluster.tuning import run_trials
from ctaod_platform.console import note
from ctaod_platform.stages.models import Training
from ctaod_platform.staging import Stages
from ctaod_platform.study import Study
from ctaod_platform.trial_queue import TrialQueue

_WAVES = 4  # of trainings between turns of trials, so that results come in while a long study runs


def compute(studies: Sequence[Study], cluster: Cluster) -> None:
    plans, store = [study.plan for study in studies], studies[0].plan.store
    failed: dict[str, str] = {}
    queue, has_waited = TrialQueue(studies, failed, cluster.claims), False
    cluster.start(sorted({path for plan in plans for path in plan.local_paths()}))
    if shards := {shard.name: shard for plan in plans for shard in plan.missing_shards()}:
        build_shards(list(shards.values()), store, cluster)
    while True:
        is_done = queue.is_done()  # first, since a sampler's next round adds trainings
        missing = {each.model.key: each for plan in plans for each in plan.missing_trainings()}
        trainings = [training for key, training in missing.items() if key not in failed]
        if is_done and not trainings:
            _build_statistics(plans, failed, cluster)
            return
        wave = _claimed(trainings, plans, cluster)
        untrained = train_models(wave, store, cluster)
        if untrained and sum(len(plan.trainings) for plan in plans) == 1:
            raise InputError(*untrained.values())
        failed |= untrained | _build_statistics(plans, failed, cluster)
        if queue.can_start():
            run_trials(queue, store, cluster)
        elif not wave and cluster.claims.has_met_others:
            # Outside Tune, whose idle actors would keep the other job from the cluster.
            if not has_waited:
                note(
                    "Waiting for work that another job has claimed; if that job is dead, this one takes over"
                )
            has_waited = True
            time.sleep(BEAT_SECONDS / 2)


def _claimed(trainings: Sequence[Training], plans: Sequence[Stages], cluster: Cluster) -> list[Training]:
    wave: list[Training] = []
    for training in trainings:
        if len(wave) < _WAVES * cluster.capacity.concurrent_trials and cluster.claims.take(
            [training.model.key]
        ):
            wave.append(training)
    for plan in plans:
        plan.forget_statistics_of({training.model.key for training in wave})
    return wave


def _build_statistics(plans: Sequence[Stages], failed: Container[str], cluster: Cluster) -> dict[str, str]:
    store = plans[0].store
    missing = {stage.name: stage for plan in plans for stage in plan.missing_statistics()}
    ready = [
        stage
        for name, stage in missing.items()
        if name not in failed and stage.model.is_in(store) and cluster.claims.take([name])
    ]
    failures = build_statistics(ready, store, cluster) if ready else {}
    cluster.claims.release(stage.name for stage in ready)
    return failures
