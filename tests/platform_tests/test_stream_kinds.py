"""Named and composed streams, on miniature datasets in their native layouts."""

import numpy as np
import pytest

import paper_datasets
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.data.protocols import NAMED_STREAMS
from ctaod_core.errors import InputError
from ctaod_platform.stages.trial_files import read_predictions
from support import planned, run_without_ray

DATASETS = {"coco": "coco", "shift": "shift", "kitti": "kitti", "cityscapes": "cityscapes", "acdc": "acdc"}


@pytest.fixture
def study(paper_data, workspace, tmp_path):
    def of(stream, methods=("direct",)):
        values = {
            "data_root": str(paper_data),
            "detector": str(workspace / "model.safetensors"),
            "source": {"path": str(workspace / "coco"), "limit": 12},
            "streams": [{"name": "stream", **stream}],
            "run": {"short_side": 64, "long_side": 128},
            "methods": list(methods),
        }
        return planned("benchmark_adaptation", values, tmp_path / "store")

    return of


def named(name):
    return {"domains": name, "dataset": DATASETS.get(name.partition("-")[0])}


def domains(study):
    return study.plan.streams["stream"].domains


@pytest.mark.parametrize(
    "stream",
    [
        *(
            pytest.param(named(name), id=name, marks=[] if name == "shift-continuous" else pytest.mark.slow)
            for name in NAMED_STREAMS
            if not name.startswith("synthetic")
        ),
        {"dataset": {"scenes": {"images": 4, "weather": "fog", "drift": True}}, "domains": "clean"},
        {
            "dataset": "coco",
            "domains": "contrast,clean",
            "rounds": 2,
            "gradual": True,
            "severity": 2,
            "shuffle": True,
        },
    ],
)
def test_every_method_runs_on_every_kind_of_stream(study, stream):
    own = study(stream, METHODS.names())
    summary, report = run_without_ray(own)
    assert [trial["status"] for trial in summary["trials"]] == ["finished"] * len(METHODS.names())
    for trial in summary["trials"]:
        assert [each["name"] for each in trial["domains"]] == [each.name for each in domains(own)]
        assert 0 <= trial["metrics"]["mAP"] <= 1 and trial["metrics"]["non_finite_steps"] == 0
        assert f"| {trial['params']['method']} " in report
    assert max(trial["metrics"]["mAP"] for trial in summary["trials"]) > 0


def test_shift_discrete_has_the_papers_conditions_in_order(study):
    found = [
        (
            each.name,
            *{
                tuple(dict(own)[key] for key in ("weather_coarse", "timeofday_coarse"))
                for own in each.dataset.table["attributes"].to_pylist()
            },
        )
        for each in domains(study(named("shift-discrete")))
    ]
    assert found == list(
        zip(
            ["cloudy", "overcast", "fog", "rain", "dawn", "night", "clear"],
            paper_datasets.SHIFT_CONDITIONS,
            strict=True,
        )
    )


def test_shift_continuous_resets_for_each_sequence(study):
    own = study(named("shift-continuous"), ["align"])
    assert [(each.column, each.reset, len(each.dataset)) for each in domains(own)] == [
        ("fog", True, 5)
    ] * 2 + [("rain", True, 5)] * 2
    trial = run_without_ray(own)[0]["trials"][1]
    # The sequences show the same frames, so only a memory of the first could change the second.
    first, second = (
        np.column_stack(read_predictions(own.plan.store, trial["id"], position)) for position in (0, 1)
    )
    assert len(first) and np.array_equal(first, second)
    assert trial["metrics"]["mAP/fog"] == pytest.approx(
        np.mean([each["mAP"] for each in trial["domains"][:2]])
    )


def test_kitti_has_its_own_metric_batch_and_renderings(study):
    own = study(named("kitti-weather"))
    fog, rain, snow, clear = domains(own)
    assert ["fog_30" in fog.dataset.value("path", 0), "200mm" in rain.dataset.value("path", 0)] == [
        True,
        True,
    ]
    assert (snow.corruption, snow.severity, clear.corruption, clear.clean) == ("snow", 5, None, True)
    assert not clear.dataset.objects.ignore.any()  # DontCare is dropped
    summary, report = run_without_ray(own)
    (trial,) = summary["trials"]
    assert trial["params"]["batch_size"] == 16 and "VOC AP50" in report
    assert trial["metrics"]["mAP"] == trial["metrics"]["AP50"] > 0


def test_rounds_gradual_severity_and_shuffling(study):
    stream = {"dataset": "coco", "domains": "fog,snow,frost,contrast,clean"}
    gradual = domains(study({**stream, "gradual": True, "severity": 3}))
    assert [(each.name, each.severity) for each in gradual[:6]] == [
        *(("fog-s1", 1), ("fog-s2", 2), ("fog-s3", 3), ("fog-s2-2", 2), ("fog-s1-2", 1), ("snow-s1", 1))
    ]
    shuffled = study({**stream, "rounds": 3, "shuffle": True})
    rounds = [
        tuple(each.corruption for each in domains(shuffled) if each.column == f"round-{n}") for n in (1, 2, 3)
    ]
    assert len(set(rounds)) > 1 and all(
        set(own[:4]) == {"fog", "snow", "frost", "contrast"} and own[4] is None for own in rounds
    )
    assert len({each.name for each in domains(shuffled)}) == 15 and len(shuffled.plan.shards) == 4
    assert shuffled.id == study({**stream, "rounds": 3, "shuffle": True}).id


def test_what_a_stream_lacks_is_named(study):
    with pytest.raises(InputError, match="unknown attribute 'weather_coarse'"):
        study({"dataset": {"path": "acdc", "split": "val"}, "domains": "shift-discrete"})
    with pytest.raises(InputError, match=r"missing datasets: .*coco/fog/fog_30, .*coco/rain/200mm"):
        study({"dataset": "coco", "domains": "kitti-weather"})
