"""Choosing on validation streams, pruning, and trials that collapse."""

from pathlib import Path

import pytest

from ctaod_core.detectors.checkpoints import detector_bytes
from ctaod_core.errors import InputError
from ctaod_platform.config import read_config
from ctaod_platform.stages.trial_files import read_predictions, result_file
from ctaod_platform.store import Store
from support import planned, run_without_ray, tiny_detector

RUINOUS = "search={lr: [1e-4, 1e9]}", "method={tau1: 0, clip_norm: null}", "evenly_skip=[]"
ORDER = "streams.0.domains=[brightness,contrast,clean]", "streams.0.severity=1"


@pytest.fixture
def study(workspace, tmp_path):
    def of(*settings, job="sweep_skip"):
        values = read_config(workspace / "sweep.yaml")
        for key in ("validation", *(("search", "evenly_skip") if job != "sweep_skip" else ())):
            del values[key]
        return planned(job, values, tmp_path / "store", *settings)

    return of


def images_of(stream):
    return set(stream.domains[0].dataset.table["id"].to_pylist())


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ([], "other-corruptions"),
        (["streams.0.dataset={path: coco, limit: 12}"], "validation"),
        (["validation=oracle"], "oracle"),
        (["validation={name: v, dataset: {path: coco, limit: 5}, domains: clean}"], "oracle"),
        (["validation=[{name: v, dataset: {path: coco, split: train}, domains: clean}]"], "validation"),
        (["search.tau1=3"], "fixed"),
    ],
)
def test_the_label_follows_from_the_images(study, settings, rule):
    summary, report = run_without_ray(study("evenly_skip=[]", "run.short_side=32", *settings))
    assert summary["selection"] == rule and ("oracle" in report) == (rule == "oracle")


def test_the_default_is_the_spare_corruptions_of_the_images_after_the_limit(study):
    reported, validation = study("streams.0.dataset={path: coco, limit: 10}").plan.streams.values()
    assert [each.name for each in validation.domains] == [
        "speckle_noise",
        "gaussian_blur",
        "spatter",
        "saturate",
    ]
    assert images_of(validation) == set(map(str, range(11, 21))) and not images_of(validation) & images_of(
        reported
    )


@pytest.mark.parametrize("job", ["sweep_skip", "benchmark_adaptation"])
def test_the_choice_is_the_best_on_validation_even_if_it_is_the_worst_reported(study, job):
    space = "search={lr: [1, 2, 3]}", "report=chosen", "evenly_skip=[]"
    own = study(
        *(space if job == "sweep_skip" else ["methods=[{method: align-skip, search: {lr: [1, 2, 3]}}]"]),
        job=job,
    )
    reported = []
    while trial := own.search.take():
        best = trial.varied.get("lr") == 2
        result = {
            "metrics": {"mAP": 0.1 + 0.5 * (best == (trial.stream != "noisy")), "fps": 1, "update_share": 1}
        }
        own.plan.store.write_json(result_file(trial.id), result)
        own.search.finish(trial.id, result)
        reported += [trial.varied["lr"]] if (trial.stream, trial.method) == ("noisy", "align-skip") else []
    assert reported == [2]


def test_other_renderings_of_the_reported_frames_are_no_other_images(study, paper_data):
    def stream(name, images):
        return f"{{name: {name}, dataset: '{paper_data}/kitti', domains: [{{name: wet, images: {images}}}]}}"

    own = study(f"streams=[{stream('fog', 'fog/fog_30')}]", f"validation={stream('rain', 'rain/200mm')}")
    assert run_without_ray(own)[0]["selection"] == "other-corruptions"


def test_each_detector_gets_its_own_setting(study, workspace, tmp_path):
    (other := tmp_path / "other.safetensors").write_bytes(detector_bytes(tiny_detector()))
    fog = "dataset: coco, domains: fog"
    streams = f"streams=[{{name: a, {fog}}}, {{name: b, {fog}, detector: '{other}'}}]"
    own = study(streams, "methods=[{method: norm, search: {prior: [1, 2]}}]", job="benchmark_adaptation")
    while trial := own.search.take():
        best = {"validation-a": 1, "validation-b": 2}.get(trial.stream)
        own.search.finish(trial.id, {"metrics": {"mAP": float(trial.varied.get("prior") == best)}})
    reported = {each.stream: each.varied for each in own.search.trials.values() if each.method == "norm"}
    assert (reported["a"], reported["b"]) == ({"prior": 1}, {"prior": 2})


def test_a_ruined_trial_is_flagged_and_not_recommended(study):
    summary, report = run_without_ray(study(*RUINOUS, *ORDER, "validation=oracle"))
    for trial in summary["trials"]:
        assert trial["status"] == "finished" and bool(trial["warnings"]) == (trial["varied"].get("lr") == 1e9)
    assert "NaN or infinity, from brightness on" in report and "collapsed by " in report
    assert summary["recommended"]["varied"] == {"lr": 1e-4}


def test_a_poor_trial_is_pruned_and_runs_on_once_pruning_is_off(study):
    def ruined(*settings):
        trials = run_without_ray(study(*RUINOUS, *ORDER, "validation=oracle", *settings))[0]["trials"]
        assert [trial["status"] for trial in trials[:-1]] == ["finished"] * 4
        return trials[-1]["status"], len(trials[-1]["domains"]), trials[-1]["cached"]

    assert ruined("prune=0.05") == ("pruned", 1, False)
    assert ruined("prune=0.05") == ("pruned", 1, True)
    assert ruined() == ("finished", 3, False)


def test_a_point_pruned_on_validation_is_not_reported(study):
    summary, report = run_without_ray(study(*RUINOUS, *ORDER, "prune=0.02"))
    ruined = [
        trial
        for trial in summary["trials"]
        if trial["params"]["method"] == "align-skip" and trial["varied"]["lr"] > 1
    ]
    assert [(trial["params"]["stream"], trial["status"]) for trial in ruined] == [
        ("validation-noisy", "pruned")
    ]
    assert "pruned after speckle_noise" in report


def test_sweep_adaptor_changes_one_thing_at_a_time(study):
    summary, report = run_without_ray(
        study(
            "r=[4,32]",
            "validation=oracle",
            "streams.0.domains=[brightness]",
            "streams.0.severity=1",
            "method.lr=0.03",
            job="sweep_adaptor",
        )
    )
    trials = {trial["id"]: trial for trial in summary["trials"]}
    rows = {row["name"]: trials[row["streams"]["noisy"]["trials"][0]] for row in summary["rows"]}
    assert len(rows) == 8 and len(trials) == 7 and rows["adaptors"] is rows["r=32"]
    assert rows["backbone"]["metrics"]["trained_share"] == 1
    sizes = [rows[name]["metrics"]["trained_parameters"] for name in ("backbone", "r=4", "r=32")]
    assert sizes == sorted(sizes, reverse=True) and f"{sizes[1]:,}" in report
    store = Store(str(Path(summary["report"]).parents[2]))
    assert len({read_predictions(store, trial, 0).score.tobytes() for trial in trials}) == 7


def test_an_impossible_pair_is_refused_with_the_reason(tmp_path):
    recipe = {"classes": ["car"], "datasets": [{"scenes": {"images": 10, "split": "train"}}]}
    recipe |= {"model": {"backbone": "swin-mini"}, "training": {"pretrained": False}}
    values = {
        "detector": recipe,
        "streams": [{"name": "s", "dataset": {"scenes": {"images": 4}}, "domains": "clean"}],
    }
    with pytest.raises(InputError, match="norm cannot adapt faster-rcnn-swin-mini: it works on batch norms"):
        planned("benchmark_adaptation", values, tmp_path, "methods=align,norm")
    assert {trial.method for trial in planned("benchmark_adaptation", values, tmp_path).known_trials} == {
        *("direct", "actmad", "mean-teacher", "align", "align-skip")
    }
