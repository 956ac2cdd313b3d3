"""A trial's metrics over a whole stream."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ctaod_platform.stages.streams import Domain


def over_domains(domains: Sequence[Mapping[str, Any]], planned: Sequence[Domain]) -> dict[str, Any]:
    """Scores are over the domains that have labels, and None if there is none."""

    def total(key: str) -> float:
        return sum(domain[key] for domain in domains)

    scored = [domain for domain in domains if domain["mAP"] is not None]
    metrics = {
        score: fmean(domain[score] for domain in scored) if scored else None for score in ("mAP", "AP50")
    }
    shifted, columns = [], defaultdict(list)
    for domain, plan in zip(domains, planned, strict=False):
        if domain["mAP"] is not None:
            shifted += [] if plan.clean else [domain["mAP"]]
            columns[plan.column].append(domain["mAP"])
    if 0 < len(shifted) < len(scored):
        metrics["mAP_without_clean"] = fmean(shifted)
    metrics |= {f"mAP/{domain['name']}": domain["mAP"] for domain in scored}
    metrics |= {f"mAP/{column}": fmean(scores) for column, scores in columns.items()}
    metrics |= {
        key: total(key) for key in ("forward_steps", "backward_steps", "non_finite_steps", "warmup_seconds")
    }
    metrics["update_share"] = total("backward_steps") / total("forward_steps")
    metrics["fps"] = total("images") / total("seconds")
    return metrics
