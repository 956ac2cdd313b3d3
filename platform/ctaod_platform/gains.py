"""How much a setting gains over Direct-Test, and how sure that is."""

from collections.abc import Sequence

from ctaod_core.metrics.bootstrap import Pair, paired_gain
from ctaod_platform.plan import Plan
from ctaod_platform.search import Search
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.trials import Trial, read_predictions


def gain_over_direct(trials: Sequence[Trial], search: Search, plan: Plan) -> dict[str, float] | None:
    """`trials` are one setting's, finished. None if Direct-Test has no result to set beside each."""
    direct = {
        (each.stream, each.seed, each.run): each
        for each in search.trials.values()
        if each.method == "direct" and search.all_finished([each])
    }
    pairs = [
        (trial, other) for trial in trials if (other := direct.get((trial.stream, trial.seed, trial.run)))
    ]
    if len(pairs) < len(trials) or trials[0].method == "direct":
        return None
    store, name = (
        plan.store,
        f"gains/{stage_key('gain', [[each.id for each in pair] for pair in pairs])}.json",
    )
    if not store.exists(name):
        streams = (
            (
                Pair._make(
                    [
                        domain.dataset,
                        *(read_predictions(store, each.id, position) for each in pair),
                        stream.metric,
                    ]
                )
                for position, domain in enumerate(stream.domains)
                if not domain.dataset.objects.ignore.all()
            )
            for pair in pairs
            for stream in [plan.streams[pair[0].stream]]
        )
        store.write_json(name, paired_gain(streams)._asdict())
    return dict(store.read_json(name))
