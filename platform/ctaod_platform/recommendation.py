"""The setting that a sweep recommends, and how sure its gain over Direct-Test is."""

from collections.abc import Sequence
from typing import Any

from ctaod_core.metrics.bootstrap import paired_gain
from ctaod_dashboards.tradeoff import Setting, Trial, group_settings, recommend
from ctaod_platform.plan import Plan
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.trials import read_predictions


def recommendation(trials: Sequence[Trial], tolerance: float, plan: Plan) -> dict[str, Any] | None:
    settings = group_settings(trials)
    if (choice := recommend(settings, tolerance)) is None:
        return None
    baselines = [
        setting
        for setting in settings
        if setting.method == "direct" and setting.varied.items() <= choice.varied.items()
    ]
    return {
        **{name: choice.trials[0]["params"][name] for name in ("tau1", "tau2")},
        **{name: choice.mean(name) for name in ("mAP", "fps", "update_share")},
        "varied": choice.varied,
        "trials": [trial["id"] for trial in choice.trials],
        "tolerance": tolerance,
        "gain": _gain(choice, baselines[0], plan) if baselines else None,
    }


def _gain(choice: Setting, baseline: Setting, plan: Plan) -> dict[str, float]:
    def in_order(setting: Setting) -> list[Trial]:
        return sorted(setting.trials, key=lambda trial: (trial["params"]["stream"], trial["params"]["seed"]))

    store, pairs = plan.store, list(zip(in_order(choice), in_order(baseline), strict=True))
    name = f"gains/{stage_key('gain', [[trial['id'] for trial in pair] for pair in pairs])}.json"
    if not store.exists(name):
        streams = (
            (
                (
                    domain.dataset,
                    read_predictions(store, ours["id"], position),
                    read_predictions(store, theirs["id"], position),
                )
                for position, domain in enumerate(plan.streams[ours["params"]["stream"]].domains)
                if not domain.dataset.objects.ignore.all()
            )
            for ours, theirs in pairs
        )
        store.write_json(name, paired_gain(streams)._asdict())
    return dict(store.read_json(name))
