"""A trial on a split: a trained model, without adaptation, on the targets and then the held-out data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ctaod_core.data.dataset import Dataset
from ctaod_core.metrics.coco import coco_summary
from ctaod_core.metrics.miss_rate import RULES, subset_curves
from ctaod_core.metrics.predictions import Predictions
from ctaod_platform.split_specs import SplitSpec
from ctaod_platform.stages.streams import Domain, Stream
from ctaod_platform.stages.trials import MethodCost, Trial
from ctaod_platform.store import Store

_SIZES = {"AP_small": "APs", "AP_medium": "APm", "AP_large": "APl"}


@dataclass(frozen=True, kw_only=True)
class SplitTrial(Trial):
    split: SplitSpec
    row: str
    recipe: dict[str, Any]  # every setting of its model, training and objectives

    def params(self) -> dict[str, Any]:
        about = {
            "objective": self.row,
            "split": self.stream,
            "detector": self.model.name,
            "device": self.device,
        }
        return {**about, **self.recipe, **{f"run.{name}": value for name, value in self.run.plain().items()}}

    def reported(self, stream: Stream) -> Sequence[Domain]:
        return stream.domains[: len(self.split.targets)]

    def further_scores(self, dataset: Dataset, predictions: Predictions) -> dict[str, Any]:
        """A subset or a size without objects has no entry."""
        rules, scale = RULES[self.split.miss_rate.rules], self.split.miss_rate.height_scale
        subsets = {
            name: subset._replace(height=(subset.height[0] / scale, subset.height[1] / scale))
            for name, subset in rules.subsets.items()
        }
        curves = subset_curves(
            dataset, predictions, self.split.miss_rate_label, replace(rules, subsets=subsets)
        )
        curves = {name: curve for name, curve in curves.items() if curve.objects}
        by_size = coco_summary(dataset, predictions)
        return {
            **{f"miss_rate_{name}": curve.log_average(rules) for name, curve in curves.items()},
            "miss_rates": {name: curve.sampled(rules).tolist() for name, curve in curves.items()},
            **{name: by_size[key] for name, key in _SIZES.items() if by_size[key] is not None},
        }

    def metrics(
        self, domains: Sequence[Mapping[str, Any]], stream: Stream, store: Store, cost: MethodCost
    ) -> dict[str, Any]:
        count = len(self.split.targets)
        targets, metrics = domains[:count], {}
        for name in ("mAP", "AP50"):
            metrics[name] = fmean(target[name] for target in targets)
        if rates := [target["miss_rate_all"] for target in targets if "miss_rate_all" in target]:
            metrics["miss_rate"] = fmean(rates)
        metrics["held_out_mAP"] = fmean(domain["mAP"] for domain in domains[count:])
        metrics["fps"] = sum(each["images"] for each in targets) / sum(each["seconds"] for each in targets)
        for target in targets:
            scores = [
                name for name in target if name in ("mAP", "AP50", *_SIZES) or name.startswith("miss_rate_")
            ]
            metrics |= {f"{name}/{target['name']}": target[name] for name in scores}
        return {**metrics, **store.read_json(self.model.record_file)["metrics"]}

    def details(self, store: Store) -> dict[str, Any]:
        record = store.read_json(self.model.record_file)
        return {"weights": record["weights"]} if "weights" in record else {}
