"""The baseline's sweep: a default Ray Tune script around the plain loop, scored by pycocotools.

sweep.py prepares its folder and runs it. It writes each trial's mAP and updates to plain.json there.
"""

import json
import os
import sys
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from contenders import cached_source
from ctaod_core.data.batching import prefetch
from plain_loop import PlainLoop
from stock import decoded, load_stock


def trial(config: dict[str, Any]) -> dict[str, float]:
    folder, device = Path(config["folder"]), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    stock = load_stock(config["detector"], config["short_side"])
    stock.model.to(device, memory_format=torch.channels_last if config["bf16"] else torch.contiguous_format)
    thresholds = float(config["tau1"]), float(config["tau2"])
    loop = PlainLoop(stock, cached_source(folder, device), config["gap"], *thresholds)
    truth, scores = COCO(str(folder / "coco/annotations/instances_val2017.json")), []
    for domain in config["domains"]:
        files = (folder / domain / image["file_name"] for image in truth.imgs.values())
        found = []
        for images in prefetch(decoded, batched(map(Path.read_bytes, files), 4)):
            found += loop.step([image.to(device) for image in images], bf16=config["bf16"])[0]
        results = [
            {"image_id": image, "category_id": label + 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            for image, own in zip(truth.imgs, found, strict=True)
            for (x1, y1, x2, y2), label, score in zip(
                *(own[key].tolist() for key in ("boxes", "labels", "scores")), strict=True
            )
        ]
        scores.append(_coco_map(truth, results) if results else 0.0)
    return {"mAP": sum(scores) / len(scores), "updates": loop.updates}


def _coco_map(truth: Any, results: Any) -> float:
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return float(evaluation.stats[0])


def main(folder: Path) -> None:
    from ctaod_platform.cluster.local import local_ray  # first: it keeps Ray on loopback

    from ray import tune  # isort: skip

    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    config = json.loads((folder / "plain-config.json").read_text())
    space = config | {name: tune.grid_search(config[name]) for name in ("tau1", "tau2")}
    with local_ray():
        results = tune.Tuner(
            tune.with_resources(trial, {"cpu": 4, "gpu": 1} if torch.cuda.is_available() else {"cpu": 1}),
            param_space=space,
            run_config=tune.RunConfig(storage_path=str(folder / "ray")),
        ).fit()
    rows = results.get_dataframe()[["config/tau1", "config/tau2", "mAP", "updates"]]
    (folder / "plain.json").write_text(rows.to_json(orient="values"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
