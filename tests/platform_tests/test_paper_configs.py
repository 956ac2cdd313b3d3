"""The shipped full-size configs, with small models, on miniature datasets in their native layouts."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch

from ctaod_core.data.protocols import NAMED_STREAMS
from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_dashboards.published import published
from ctaod_dashboards.report import render_report
from ctaod_platform.commands.run import study_config
from support import ROOT, TINY_MODEL, planned, run_job, run_without_ray

CONFIGS = ROOT / "jobs/configs"


def shrunk(name, paper_data):
    """The job and its config. Only sizes change, and long lists of values lose their middle."""
    values = study_config(path := CONFIGS / f"{name}.yaml")
    for holder in (values, *values["streams"]):
        if recipe := holder.get("detector"):
            backbone = "swin-mini" if "swin" in recipe["model"]["backbone"] else "resnet-mini"
            recipe["model"] = {**TINY_MODEL, "backbone": backbone, "proposals": 8}
            recipe["training"] |= {"steps": 2, "batch_size": 2, "pretrained": False, "short_sides": [64, 96]}
    for holder in (values, *(each for each in values.get("methods", ()) if isinstance(each, dict))):
        if "search" in holder:
            holder["search"] = {
                key: axis[: 1 if n else 2] for n, (key, axis) in enumerate(holder["search"].items())
            }
    values |= {key: values[key][-2:] for key in ("r", "evenly_skip") if key in values}
    values |= {
        "data_root": str(paper_data),
        "resources": {"device": "cpu"},
        "run": {"short_side": 32, "long_side": 64},
    }
    return re.search(r"jobs/(\w+)\.py", path.read_text())[1], values


def untrained(recipe):
    torch.manual_seed(0)
    return FasterRcnn(recipe.model, recipe.classes)


@pytest.fixture(scope="module")
def results(paper_data, tmp_path_factory):
    store, known = tmp_path_factory.mktemp("store"), {}

    def of(name):
        if name not in known:
            known[name] = run_without_ray(planned(*shrunk(name, paper_data), store), untrained)
        return known[name]

    return of


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("source_*.yaml")))
def test_a_recipe_finds_its_training_data_and_its_stream(results, name):
    summary, report = results(name)
    assert [trial["status"] for trial in summary["trials"]] == ["finished"] and "The model: " in report
    assert not summary["unmatched_classes"]


@pytest.mark.parametrize(
    ("name", "streams"),
    [
        pytest.param("table1_coco", 2, marks=pytest.mark.slow),
        pytest.param("table2_shift", 4, marks=pytest.mark.slow),
        ("table6_kitti", 2),
    ],
)
def test_a_table_has_every_method_that_its_backbone_allows(results, name, streams):
    summary, report = results(name)
    assert {trial["status"] for trial in summary["trials"]} == {"finished"}
    rows = {row["name"]: row for row in summary["rows"]}
    assert list(rows) == ["direct", "norm", "dua", "actmad", "mean-teacher", "align", "align-skip"]
    assert [len(row["streams"]) for row in rows.values()] == [streams, *[streams // 2] * 2, *[streams] * 4]
    assert "No result for norm: norm cannot adapt faster-rcnn-swin-mini: it works on batch norms" in report
    assert report.count("\n## Stream") == streams and "Without clean" in report and "published" not in report
    assert (
        all(cell["chosen"].keys() == {"lr", "clip_norm"} for cell in rows["align"]["streams"].values())
        and summary["selection"] == "other-corruptions"
    )


@pytest.mark.slow
def test_the_ablation_tables(results):
    summary, report = results("tables3to5_ablations")
    assert [len(row["streams"]) for row in summary["rows"]] == [6] * 8
    assert [
        report.count(f"### {title}") for title in ("What to update", "Loss terms", "Reduction ratio")
    ] == [6] * 3


@pytest.mark.parametrize(
    ("name", "streams"), [("figures3to5_skipping", 2), pytest.param("all_streams", 4, marks=pytest.mark.slow)]
)
def test_a_sweep_writes_the_figures_data(results, name, streams):
    summary, _ = results(name)
    assert len(summary["recommended"]["trials"]) == streams
    tradeoff, by_domain, timeline = (
        list(csv.DictReader(Path(summary["report"]).with_name(f"{file}.csv").read_text().splitlines()))
        for file in ("tradeoff", "domains", "timeline")
    )
    assert len(tradeoff) == len(summary["trials"])
    for point in (each for each in tradeoff if each["setting"].startswith("align-skip")):
        own, parts = (
            [row for row in rows if all(row[key] == point[key] for key in ("stream", "setting"))]
            for rows in (timeline, by_domain)
        )
        assert len(own) == int(point["forward_steps"]) and all(float(row["gap_ratio"]) >= 0 for row in own)
        assert (
            int(own[-1]["updates"])
            == int(point["backward_steps"])
            == sum(int(row["backward_steps"]) for row in parts)
        )


@pytest.mark.slow
def test_the_sweep_over_all_streams_runs_on_ray(paper_data, tmp_path):
    job, values = shrunk("all_streams", paper_data)
    (tmp_path / "all.yaml").write_text(json.dumps(values))
    result = run_job(
        job,
        "--config",
        tmp_path / "all.yaml",
        "--store",
        tmp_path / "store",
        home=tmp_path / "home",
        timeout=1200,
    )
    assert len(result["recommended"]["trials"]) == 4 and len(list(tmp_path.glob("store/models/*"))) == 3


def test_published_values_stand_beside_ours_only_under_the_papers_protocol(results):
    summary = json.loads(json.dumps(results("table6_kitti")[0]))
    stream = next(each for each in summary["streams"] if each["name"] == "kitti-weather-resnet50")
    stream |= {"images": 4 * 3741, "backbone": "resnet50"}
    assert "published" not in render_report(summary)
    for trial in summary["trials"]:
        trial["params"] |= {"short_side": 370, "long_side": 1333}
    lines = [line.replace(" ", "") for line in render_report(summary).splitlines() if "published" in line]
    assert len(lines) == 7 and lines[0].startswith("|published|33.4|63.5|29.8|88.6|53.8|42.2|")


@pytest.mark.parametrize(
    ("backbone", "changes", "mean"),
    [
        ("resnet50", {"method": "direct"}, 17.3),
        ("resnet50", {}, 22.2),
        ("swin-t", {}, 22.6),
        ("resnet50", {"method": "align-skip", "tau1": 1.1, "tau2": 1.05}, 21.9),
        ("resnet50", {"r": 1}, 22.5),
        ("swin-t", {"object_loss": False}, 16.7),
        ("resnet50", {"method": "align-skip", "tau1": 3, "tau2": 1.05}, None),
        ("resnet50", {"r": 1, "object_loss": False}, None),
        ("resnet50", {"update": "norms"}, None),
        ("resnet18", {}, None),
        ("resnet50", {"long_side": 900}, None),
        ("resnet50", {"method": "norm", "prior": 0}, None),
    ],
)
def test_the_published_means_on_coco_c(backbone, changes, mean):
    stream = {"domains": ",".join(NAMED_STREAMS["coco-c"]["domains"]), "images": 80_000, "severity": "5"}
    stream |= {"metric": "coco", "resets": 0, "backbone": backbone, "format": "coco"}
    params = {"method": "align", "update": "adaptors", "r": 32, "object_loss": True, "class_weight": "log"}
    found = published(stream, {**params, "batch_size": 4, "short_side": 800, "long_side": None, **changes})
    assert (found and 100 * found.mean) == pytest.approx(mean, abs=0.06)
