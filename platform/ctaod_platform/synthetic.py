"""What the jobs run on without a config: a small detector and streams, all on the synthetic scenes."""

from typing import Any

from ctaod_core.data.protocols import synthetic_domains


def _model_and_training() -> dict[str, Any]:
    return {
        "model": {
            "backbone": "resnet-mini",
            "short_side": 128,
            "pyramid_channels": 32,
            "anchor_sizes": [16, 32, 64, 128, 256],
            "proposals": 48,
            "training_proposals": 64,
            "training_regions": 32,
            "canonical_size": 96,
            "head_widths": [128, 128],
        },
        "training": {
            "steps": 800,
            "batch_size": 8,
            "optimizer": "adamw",
            "lr": 2e-3,
            "weight_decay": 0.05,
            "warmup_steps": 50,
            "clip_norm": 2,
            "pretrained": False,
        },
    }


def synthetic_splits(name: str, *splits: str) -> dict[str, Any]:
    return {"name": name, "splits": list(splits), **_model_and_training()}


def synthetic_study(name: str, *, validation: bool = False, continuous: bool = False) -> dict[str, Any]:
    datasets = [{"scenes": {"images": 800, "split": "train"}}]
    detector = {"classes": ["car", "person"], "datasets": datasets, **_model_and_training()}
    kinds = ["synthetic-discrete", *["synthetic-continuous"] * continuous]
    study = {
        "name": name,
        "detector": detector,
        "streams": [{"name": kind, "domains": kind} for kind in kinds],
    }
    other_streets = [{"name": "synthetic-validation", "domains": synthetic_domains("tuning")}]
    return {**study, "validation": other_streets} if validation else study
