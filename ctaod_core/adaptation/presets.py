"""The method as the paper's text gives it, and as its authors' code runs it, without that code's bugs.

A preset changes defaults; a setting that is given explicitly wins. docs/adaptation.md compares them.
"""

from typing import Any, Literal

PresetName = Literal["default", "paper", "released", "released-skip", "released-swin"]

_RELEASED: dict[str, Any] = {
    "ema_rate": 1 / 128,
    "ema_per": "sample",
    "source_images": 5000,
    "source_order": "first",
    "source_objects": "proposals",
    "region_filter": "foreground",
    "class_weight": "squared",
    "covariance_prior": 0,
    "max_term": 1e5,
    "gap": "first-20",
    "gap_factor": 2,
    "loss_ema": "from-zero",
    "forced_period": 10,
    "while_skipping": "pause",
    "scale_lr": True,
    "clip_norm": 1,
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "covariance": "diagonal",
        "ridge": 1e-4,  # only so that a dead channel divides by no zero
        "covariance_prior": 0,
        "source_objects": "ground-truth",
        "gap": "halves",
        "loss_ema": "from-first",
        "clip_norm": None,
        "resnet_adaptor": "block",
        "adaptor_norm": False,
    },
    "released": _RELEASED,
    "released-skip": {**_RELEASED, "clip_norm": 5},
    "released-swin": {**_RELEASED, "clip_norm": 5, "weight_decay": 0.05},
}
