"""A saved view of a study's trials in MLflow's pages, and the link that opens it."""

import json
import time
from collections.abc import Iterable

_METRICS = {
    "streams": ("mAP", "fps", "update_share", "peak_memory_mb"),
    "splits": ("mAP", "held_out_mAP", "miss_rate", "fps", "peak_memory_mb"),
}
_MOST_SETTINGS = 12


def saved_view(study_id: str, job: str, kind: str, varied: Iterable[str]) -> tuple[str, str]:
    """The experiment's tag, as the page's "Save as new view" writes it. A link alone selects no columns."""
    settings = [kind.removesuffix("s"), *dict.fromkeys(varied)][:_MOST_SETTINGS]
    state = {
        "searchFilter": f"tags.`ctaod.study` = '{study_id}' and tags.role != ''",
        "orderByKey": "metrics.`mAP`",
        "orderByAsc": False,
        "selectedColumns": [
            *(f"metrics.`{name}`" for name in _METRICS[kind]),
            *(f"params.`{name}`" for name in settings),
        ],
    }
    view = {"name": f"{job} {study_id}", "createdAt": int(1000 * time.time()), "state": json.dumps(state)}
    return f"mlflow.sharedViewState.{study_id}", json.dumps(view)


def view_link(address: str, experiment_id: str, study_id: str) -> str:
    query = f"viewStateShareKey={study_id}&workflowType=machine_learning"
    return f"{address}/#/experiments/{experiment_id}/runs?{query}"
