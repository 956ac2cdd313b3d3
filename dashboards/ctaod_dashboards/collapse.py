"""Noticing trials whose model has been ruined, so that their scores are not taken for a method's."""

from collections.abc import Sequence

from ctaod_dashboards.records import direct_counterparts
from ctaod_dashboards.tables import percent
from ctaod_dashboards.tradeoff import Trial

_COLLAPSED_SHARE = 0.25  # of Direct-Test's score
_LEAST_REFERENCE = 0.05  # under it, chance alone gives such shares


def warnings_of(trial: Trial, trials: Sequence[Trial]) -> list[str]:
    """`trials` holds the Direct-Test to compare with. A study on splits has none."""
    domains, found = trial.get("domains", []), []
    if count := trial["metrics"].get("non_finite_steps"):
        first = next(domain["name"] for domain in domains if domain["non_finite_steps"])
        found.append(f"{count} batches gave NaN or infinity, from {first} on")
    for other in direct_counterparts({"trials": trials}, [trial]) if trials else ():
        for own, direct in zip(domains, other["domains"], strict=False):
            if (direct["mAP"] or 0) >= _LEAST_REFERENCE and own["mAP"] < _COLLAPSED_SHARE * direct["mAP"]:
                scores = f"{percent(own['mAP'])} against Direct-Test's {percent(direct['mAP'])}"
                return [*found, f"collapsed by {own['name']}, to {scores}"]
    return found
