"""A stored trial as a bundle."""

from pathlib import Path

from ctaod_core.adaptation.bundle import Bundle, Manifest
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.errors import InputError
from ctaod_core.hashing import tensors_key
from ctaod_core.settings import parse_settings
from ctaod_dashboards.tradeoff import Trial
from ctaod_platform.specs import RunSettings, WeightsSpec
from ctaod_platform.stages.models import loaded_weights
from ctaod_platform.store import Store


def export_trial(trial: Trial, store: Store, folder: Path) -> None:
    """In the state from before its first batch."""
    if "inputs" not in trial:
        raise InputError(f"the store does not say what trial {trial['id']} ran on; run its job again")
    inputs, params = trial["inputs"], trial["params"]
    # A trial on a split is Direct-Test, and its run's settings stand apart from its training's.
    method = params.get("method", "direct")
    run = RunSettings.known(params) | {
        k.removeprefix("run."): v for k, v in params.items() if k.startswith("run.")
    }
    given = inputs["given"] and WeightsSpec(**inputs["given"])
    with loaded_weights(inputs["model"], given, store) as (weights, detector):
        values = {
            "method": method,
            "settings": METHODS[method].settings_type.known(params),
            "seed": params.get("seed", 0),
            "classes": detector.classes,
            "weights_key": tensors_key(detector.state_dict()),
        }
        sides = detector.sides(run["short_side"], run["long_side"])
        # The precision that it ran in, where it was `auto`: another would give other boxes.
        run |= {
            "short_side": sides.short_side,
            "long_side": sides.long_side,
            "precision": trial["run"]["precision"],
        }
        statistics = inputs["statistics"] and store.read(inputs["statistics"])
        Bundle(parse_settings(Manifest, values | run, trial["id"]), statistics, weights).write(folder)
