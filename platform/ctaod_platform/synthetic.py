"""What the jobs run on without a config: a small detector and a stream, both on the synthetic scenes."""

from typing import Any


def synthetic_study(name: str) -> dict[str, Any]:
    conditions = {
        "fog": {"weather": "fog"},
        "night": {"time_of_day": "night"},
        "rain": {"weather": "rain"},
        "clean": {},
    }
    domains = [
        {"name": domain, "dataset": {"scenes": {"images": 200, "split": "test", **condition}}}
        for domain, condition in conditions.items()
    ]
    detector = {
        "classes": ["car", "person"],
        "datasets": [{"scenes": {"images": 800, "split": "train"}}],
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
    return {
        "name": name,
        "detector": detector,
        "streams": [{"name": "synthetic-streets", "domains": domains}],
    }
