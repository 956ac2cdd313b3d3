"""Studies on splits, built in this process: the shipped configs in miniature, selection, and bad input."""

import json
import shutil

import pytest
from scipy import stats

import miniatures
from ctaod_core.data.splits import NAMED_SPLITS
from ctaod_core.metrics.miss_rate import miss_rate_summary
from ctaod_platform.commands.run import study_config
from ctaod_platform.stages.trial_files import read_predictions
from support import ROOT, TINY_MODEL, TINY_TRAINING, planned, rewrite, run_without_ray

CONFIGS = ROOT / "jobs/configs"
BENCHMARK = "benchmark_generalization"
PAPER = {
    "dg_leave_one_out": {
        "leave-out-bdd100k": ("cityscapes sim10k kitti", "bdd100k"),
        "leave-out-cityscapes": ("bdd100k sim10k kitti", "cityscapes"),
        "leave-out-sim10k": ("bdd100k cityscapes kitti", "sim10k"),
        "leave-out-kitti": ("bdd100k cityscapes sim10k", "kitti"),
    },
    "dg_density": {
        "dense-to-sparse": ("crowdhuman ecp", "citypersons caltech wider-pedestrian"),
        "sparse-to-dense": ("citypersons caltech wider-pedestrian", "crowdhuman ecp"),
    },
    "dg_context": {
        "open-to-driving": ("crowdhuman wider-pedestrian", "ecp caltech citypersons"),
        "driving-to-open": ("ecp caltech citypersons", "crowdhuman wider-pedestrian"),
    },
    "dg_random": {
        "random-ecp-citypersons": ("ecp citypersons", "crowdhuman caltech wider-pedestrian coco"),
        "random-ecp-caltech": ("ecp caltech", "crowdhuman wider-pedestrian coco"),
    },
    "dg_same_dataset": {f"same-{name}": (name, name) for name in ("ecp", "crowdhuman", "wider-pedestrian")},
}
SMALL = {
    "splits": [
        {
            "name": "synthetic-context",
            "sources": {"scenes": {"images": 20, "split": "train"}},
            "targets": [
                {"name": place, "scenes": {"images": 6, "place": place}} for place in ("park", "town")
            ],
        }
    ],
    "model": {**TINY_MODEL, "score_threshold": 0},
    "training": {**TINY_TRAINING, "steps": 2, "batch_size": 2},
    "seeds": [0],
}


def shrunk(values, paper_data):
    """Only sizes change."""
    values["model"] |= {**TINY_MODEL, "short_side": 64, "proposals": 8}
    values["training"] |= {
        "steps": 2,
        "batch_size": 2,
        "pretrained": False,
        "short_sides": [64, 64],
        "long_side": 128,
    }
    for row in values.get("rows", ()):
        if isinstance(row, dict) and "backbone" in row["settings"]:
            row["settings"]["backbone"] = "vit-mini"
    return values | {"seeds": [0], "data_root": str(paper_data), "resources": {"device": "cpu"}}


def test_every_real_split_has_a_config():
    assert {name for own in PAPER.values() for name in own} == {
        name for name in NAMED_SPLITS if "synthetic" not in name
    }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "dg_density" else pytest.mark.slow) for name in PAPER]
)
def test_a_papers_config_trains_and_scores_on_its_datasets(name, paper_data, tmp_path):
    values = shrunk(study_config(CONFIGS / f"{name}.yaml"), paper_data)
    study = planned(BENCHMARK, values, tmp_path)
    summary, report = run_without_ray(study)
    assert {trial["status"] for trial in summary["trials"]} == {"finished"} and not summary[
        "unmatched_classes"
    ]
    for split, (sources, targets) in zip(summary["splits"], PAPER[name].values(), strict=True):
        assert len(split["rows"]) == len(values["rows"])
        trial = study.search.trials[split["rows"][0]["trials"][0]]
        training, scored = study.plan.trainings[trial.model.key], study.plan.streams[trial.stream].domains
        assert training.recipe.training.sampling == "equal"
        assert training.recipe.model.clip_boxes == (name == "dg_leave_one_out")
        assert (
            [each.format for each in training.datasets]
            == [each.format for each in training.held_out]
            == sources.split()
        )
        assert [each.dataset.format for each in scored] == [*targets.split(), *sources.split()]
        assert not any(
            "night" in each.name for each in (*training.datasets, *(each.dataset for each in scored))
        )
        assert all(f"| Miss rate on {target} " in report for target in targets.split())
    assert "## All splits" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "name", "trials"),
    [
        (BENCHMARK, "dg_beyond_the_paper", 4 * 8),
        (BENCHMARK, "synthetic_detectors", 11),
        ("sweep_rapt", "all_splits", 10 * 3),
    ],
)
def test_the_further_configs(job, name, trials, paper_data, tmp_path):
    values = shrunk(study_config(CONFIGS / f"{name}.yaml"), paper_data)
    values |= {"search": {"clusters": values["search"]["clusters"][:2]}} if "search" in values else {}
    summary, _ = run_without_ray(planned(job, values, tmp_path))
    assert [trial["status"] for trial in summary["trials"]] == ["finished"] * trials


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    values = {**SMALL, "seeds": [0, 1, 2], "search": {"clusters": [1, 3]}}
    values["training"] = {**SMALL["training"], "steps": 30, "lr": 5e-3}
    store = tmp_path_factory.mktemp("store")
    return values, store, run_without_ray(planned("sweep_rapt", values, store))[0]


def with_scores(swept, tmp_path, score, *settings):
    """The study again, after its stored metrics have been replaced by `score(clusters, seed)`."""
    values, store, _ = swept
    shutil.copytree(store, tmp_path / "store")
    for path in tmp_path.glob("store/trials/*/result.json"):
        result = json.loads(path.read_text())
        result["metrics"] |= score(result["params"].get("clusters"), result["params"]["seed"])
        rewrite(path, json.dumps(result))
    return run_without_ray(planned("sweep_rapt", dict(values), tmp_path / "store", *settings))


@pytest.mark.parametrize(
    ("validation", "chosen", "said"),
    [("held-out", 1, "never on a target"), ("oracle", 3, "oracle selection")],
)
def test_the_targets_choose_only_under_oracle_selection(swept, tmp_path, validation, chosen, said):
    def score(clusters, seed):
        return {
            "held_out_mAP": {None: 0.1, 1: 0.5, 3: 0.2}[clusters],
            "mAP": {None: 0.1, 1: 0.0, 3: 0.9}[clusters],
        }

    summary, report = with_scores(swept, tmp_path, score, f"validation={validation}")
    assert (
        summary["splits"][0]["rows"][1]["varied"] == {"clusters": chosen}
        and summary["selection"] == validation
    )
    assert f"**rapt clusters={chosen}**" in report and said in report


def test_intervals_are_students_and_differences_are_paired_by_seed(swept, tmp_path):
    plain, rapt = [0.2, 0.3, 0.4], [0.22, 0.325, 0.418]

    def score(clusters, seed):
        return {"mAP": (rapt if clusters else plain)[seed], "held_out_mAP": bool(clusters)}

    summary, report = with_scores(swept, tmp_path, score)
    row = summary["splits"][0]["rows"][1]
    for ours, test in (
        (row["scores"], stats.ttest_1samp(rapt, 0)),
        (row["differences"], stats.ttest_rel(rapt, plain)),
    ):
        mean, margin = ours["mAP"].values()
        assert (mean - margin, mean + margin) == pytest.approx(tuple(test.confidence_interval()))
    assert "Against plain: +2.1 ± 0.9 points: it helps" in report


def test_a_trials_scores_are_of_the_targets_and_its_held_out_images_were_not_trained_on(swept):
    values, store, summary = swept
    study, row = planned("sweep_rapt", values, store), summary["trials"][-1]
    trial = next(each for each in study.known_trials if each.id == row["id"])
    park, town, held_out = row["domains"]
    assert row["metrics"]["mAP"] == pytest.approx((park["mAP"] + town["mAP"]) / 2) and town["mAP"] > 0
    assert row["metrics"]["held_out_mAP"] == held_out["mAP"] and row["metrics"]["weight_spread"] > 0.05
    (trained,), domains = (
        study.plan.trainings[trial.model.key].datasets,
        study.plan.streams[trial.stream].domains,
    )
    ids = [each.table["id"].to_pylist() for each in (trained, domains[-1].dataset)]
    assert ids == [[str(n) for n in range(18)], ["18", "19"]]

    # Enlarging everything is what `height_scale` stands for.
    truth, found = domains[1].dataset, read_predictions(study.plan.store, trial.id, 1)
    enlarged = truth.with_objects(truth.objects._replace(xyxy=truth.objects.xyxy * 2.5))
    expected = miss_rate_summary(enlarged, found._replace(xyxy=found.xyxy * 2.5), 1)
    assert town["miss_rate_reasonable"] == pytest.approx(expected["reasonable"])


def test_the_sampler_proposes_over_several_rounds_and_a_rerun_replays_them(tmp_path):
    values = {
        **SMALL,
        "sampler": "tpe",
        "points": 5,
        "search": {"clusters": {"low": 1, "high": 64, "log": True}},
    }
    first, again = (run_without_ray(planned("sweep_rapt", values, tmp_path))[0]["trials"] for _ in range(2))
    assert (
        len({trial["params"].get("clusters") for trial in first}) == 6 == len(list(tmp_path.glob("models/*")))
    )
    assert [trial["id"] for trial in again] == [trial["id"] for trial in first] and all(
        each["cached"] for each in again
    )


@pytest.mark.parametrize("validation", ["held-out", "oracle"])
def test_the_stored_model_is_the_checkpoint_that_scored_best(validation, tmp_path):
    values = {**SMALL, "rows": "plain", "validation": validation, "run": {"precision": "fp32"}}
    values["training"] = {
        **SMALL["training"],
        "steps": 40,
        "lr": 0.01,
        "schedule": "constant",
        "scored_checkpoints": 8,
    }
    (trial,) = run_without_ray(planned(BENCHMARK, values, tmp_path))[0]["trials"]
    curve = json.loads(next(tmp_path.glob("models/*/training.json")).read_text())["curve"]
    scores = {point["step"]: point["held_out_mAP"] for point in curve if "held_out_mAP" in point}
    assert (
        list(scores) == list(range(5, 41, 5))
        and scores[trial["metrics"]["chosen_step"]] == max(scores.values()) > 0
    )
    assert trial["metrics"]["mAP" if validation == "oracle" else "held_out_mAP"] == pytest.approx(
        max(scores.values())
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["splits.0.targets=copy"], "share 3 image(s)"),
        (["splits.0.targets={path: a, split: train, skip: 3}"], "the held-out data"),
        (["splits.0.held_out={name: own, path: b}"], "the held-out data"),
        (["splits.0.held_out={name: own, path: a, split: train}"], "and the held-out data"),
        (
            [
                "splits.0.sources={scenes: {images: 9}}",
                "splits.0.targets={scenes: {images: 3, weather: fog}}",
            ],
            "share 3 image(s)",
        ),
        (["splits.0.sources=[a, {path: a, limit: 2}]"], "and the held-out data"),
        (["splits.0.targets={name: held-out-1, path: b}"], "two domains are named 'held-out-1'"),
        (["rows=[{name: retinanet, objectives: rsc}]"], "rsc masks RoI features"),
        (["splits=dense"], "unknown split 'dense'"),
        (["splits=density"], "missing datasets: "),
        (["rows=retinanet+rapt"], "rapt weighs proposals"),
        (["rows=rapd"], "did you mean 'rapt'"),
        (["rows=[{name: rsc, settings: {clusters: 2}}]"], "unknown setting 'clusters'"),
        (
            ["rows=[{name: rapt, search: {clusters: [2, 0]}}]"],
            "clusters: Input should be greater than or equal to 1",
        ),
        (["rows=rapt,rapt"], "two rows are named 'rapt'"),
        (["training.seed=3"], "under `seeds`"),
        (["training.preset=paper"], "did you mean 'rapt-paper'"),
        (["held_out_corruptions=fogg"], "did you mean 'fog'"),
    ],
)
def test_bad_input_is_refused_before_anything_trains(settings, message, refusal, tmp_path):
    frames = miniatures.frames(8, cars=4)
    for name, own, split in (
        ("a", frames[:4], "train"),
        ("copy", frames[:3], "val"),
        ("b", frames[4:], "val"),
    ):
        miniatures.coco(tmp_path / name, own, split)
    split = {"name": "own", "classes": ["car"], "sources": "a", "targets": "b"}
    (config := tmp_path / "study.yaml").write_text(
        json.dumps({**SMALL, "splits": [split], "data_root": str(tmp_path)})
    )
    assert message in refusal(
        "run", BENCHMARK, "--config", config, "--store", tmp_path / "store", "--set", *settings
    )
