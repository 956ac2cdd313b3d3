"""The named streams: each is the settings of a stream in a config, which the user's own override."""

from typing import Any

from ctaod_core.data.corruptions import BENCHMARK_CORRUPTIONS, CLEAN, VALIDATION_CORRUPTIONS


def _shift(name: str, weather: str, time_of_day: str = "daytime") -> dict[str, Any]:
    return {"name": name, "where": {"weather_coarse": weather, "timeofday_coarse": time_of_day}}


def synthetic_domains(split: str, *, continuous: bool = False) -> list[dict[str, Any]]:
    conditions = {"fog": {"weather": "fog"}, "night": {"time_of_day": "night"}, "rain": {"weather": "rain"}}
    return [
        {
            "name": name,
            "dataset": {"scenes": {"split": split, "drift": continuous, **condition}},
            "reset": continuous,
        }
        for name, condition in (conditions if continuous else {**conditions, CLEAN: {}}).items()
    ]


NAMED_STREAMS: dict[str, dict[str, Any]] = {
    "coco-c": {"domains": [*BENCHMARK_CORRUPTIONS, CLEAN]},
    "coco-c-validation": {"domains": [*VALIDATION_CORRUPTIONS, CLEAN]},
    "shift-discrete": {
        "dataset": {"split": "discrete images val"},
        "domains": [
            _shift("cloudy", "cloudy"),
            _shift("overcast", "overcast"),
            _shift("fog", "foggy"),
            _shift("rain", "rainy"),
            _shift("dawn", "clear", "dawn/dusk"),
            _shift("night", "clear", "night"),
            _shift("clear", "clear"),
        ],
    },
    "shift-continuous": {
        "dataset": {"split": "continuous images 100x val"},
        "domains": [
            {"name": name, "where": {"shift_type": f"clear_to_{weather}"}, "sequences": "video"}
            for name, weather in (("fog", "foggy"), ("rain", "rainy"))
        ],
    },
    "kitti-weather": {
        "dataset": {"class_map": "kitti-adaptation"},
        "domains": [
            # The hardest renderings, in the folders of ActMAD, whose protocol the paper follows.
            {"name": "fog", "images": "fog/fog_30"},
            {"name": "rain", "images": "rain/200mm"},
            "snow",
            {"name": "clear", "corruption": CLEAN},
        ],
        "metric": "voc",
        "run": {"short_side": 370, "long_side": 1333, "batch_size": 16},
    },
    # AMROD's twelve corruptions: those of COCO-C without the noises.
    "cityscapes-c": {"dataset": {"format": "cityscapes"}, "domains": list(BENCHMARK_CORRUPTIONS[3:])},
    "acdc": {
        "domains": [{"name": name, "where": {"condition": name}} for name in ("fog", "night", "rain", "snow")]
    },
    "synthetic-discrete": {"domains": synthetic_domains("test")},
    "synthetic-continuous": {"domains": synthetic_domains("test", continuous=True)},
}
