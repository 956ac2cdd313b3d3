"""One image of each domain, with its objects and the boxes of the baseline and of the recommended setting."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ctaod_dashboards.answers import Answer
from ctaod_dashboards.records import Records, Summary
from ctaod_dashboards.tradeoff import Trial, place_of, setting_of

_LEAST_SCORE, _MOST_BOXES = 0.05, 40


def gallery_of(summary: Summary, answers: Sequence[Answer], records: Records) -> list[dict[str, Any]]:
    """A box is its corners in the original image, its class, and its score."""
    shown: dict[str, dict[str, Trial]] = {}
    for answer in answers:
        for trial in (*answer.baseline, *answer.trials):
            label = "Direct-Test" if setting_of(trial) == "direct" else setting_of(trial)
            shown.setdefault(place_of(trial), {}).setdefault(label, trial)
    return [
        {
            **{name: sample[name] for name in ("width", "height", "jpeg", "image")},
            "label": f"{sample['domain']}, in {sample['stream']}" if len(shown) > 1 else sample["domain"],
            "panels": [
                {"title": "Ground truth", "boxes": [[*box, 1] for box in sample["objects"]]},
                *(
                    {"title": label, "boxes": _boxes(sample, trial, records)}
                    for label, trial in trials.items()
                ),
            ],
        }
        for sample in records.samples(summary)
        if (trials := shown.get(sample["stream"]))
    ]


def _boxes(sample: Mapping[str, Any], trial: Trial, records: Records) -> list[list[Any]]:
    found = records.predictions(trial, sample["position"])
    found = found.select((found.image == sample["row"]) & (found.score >= _LEAST_SCORE)).best_first()
    return [
        [*np.round(xyxy.astype(float), 1).tolist(), sample["classes"][label], round(float(score), 3)]
        for _, xyxy, label, score in zip(*(field[:_MOST_BOXES] for field in found), strict=True)
    ]
