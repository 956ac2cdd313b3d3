"""`ctaod report`, and the files that a study leaves for other tools."""

import csv
import itertools
import json
import shlex
import sys
from pathlib import Path
from wsgiref.util import setup_testing_defaults

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctaod_core.metrics.bootstrap import bootstrap_scores, gain_of
from ctaod_dashboards.charts.search import explained_share
from ctaod_dashboards.exports import as_csv, as_latex
from ctaod_dashboards.tables import Table
from ctaod_platform.stages.trial_files import read_predictions
from ctaod_platform.store import Store
from ctaod_platform.summaries import SummaryWriter
from support import planned, rewrite, run, run_family


def by_setting(summary, stream):
    trials = (trial for trial in summary["trials"] if trial["params"]["stream"] == stream)
    return {json.dumps([trial["params"]["method"], trial["varied"]]): trial for trial in trials}


@pytest.mark.parametrize("kind", ["--min-fps", "--max-updates"])
def test_a_budget_gets_the_setting_that_validates_best_within_it(swept, command, copy_of, kind):
    store, summary = copy_of(swept[0]), swept[1]
    reported, validated = by_setting(summary, "noisy"), by_setting(summary, "other")
    metric, sign = ("fps", 1) if kind == "--min-fps" else ("update_share", -1)
    for limit in sorted({trial["metrics"][metric] for trial in reported.values()})[::4]:
        (study,) = command("report", summary["id"][:6], "--store", store, kind, repr(limit))["studies"]
        allowed = [key for key, trial in reported.items() if sign * (trial["metrics"][metric] - limit) >= 0]
        (chosen,) = [key for key in allowed if [reported[key]["id"]] == study["recommended"][0]["trials"]]
        assert validated[chosen]["metrics"]["mAP"] == max(validated[key]["metrics"]["mAP"] for key in allowed)
    assert (store / "studies" / summary["id"] / "report.html").read_bytes() == Path(
        summary["report"]
    ).read_bytes()


def test_a_budgets_gain_comes_from_the_store_alone(swept, workspace, copy_of):
    store, summary = copy_of(swept[0]), swept[1]
    path = store / "studies" / summary["id"] / "summary.json"
    direct, align = (by_setting(summary, "noisy")[key] for key in ('["direct", {}]', '["align", {"r": 4}]'))
    stored = json.loads(path.read_text())
    for trial in stored["trials"]:
        trial["metrics"]["fps"] = 1e6 if trial["id"] == align["id"] else 1
    rewrite(path, json.dumps(stored))
    program = "import sys; sys.modules['torch'] = None; from ctaod_platform.cli import main; sys.exit(main())"
    said = run(
        [sys.executable, "-c", program, "report", "test", "--store", store, "--min-fps", "1000"]
    ).stdout
    domains = planned("sweep_skip", summary["config"], store).plan.streams["noisy"].domains
    ours, theirs = (
        np.mean(
            [
                bootstrap_scores(each.dataset, read_predictions(Store(str(store)), trial["id"], n))
                for n, each in enumerate(domains)
            ],
            0,
        )
        for trial in (align, direct)
    )
    assert (
        "**align r=4**" in said
        and "{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * np.array(gain_of(ours - theirs))) in said
    )


def test_bad_requests(swept, command, refusal, tmp_path):
    store = "--store", swept[0]
    for share in ("10", "-1%", "nan", "half"):
        assert "as 10% or as 0.1" in refusal("report", *store, f"--max-updates={share}")
    assert "--min-fps nan" in refusal("report", *store, "--min-fps", "nan")
    assert "unknown study 'tset'" in refusal("report", "tset", *store)
    assert "no job has run" in refusal("report", "--store", tmp_path)
    assert "missing" in refusal("report", "test", *store, "--output", tmp_path / "missing/a.html")
    (study,) = command("report", "test", *store, "--min-fps", "1e9", "--output", tmp_path / "a.html")[
        "studies"
    ]
    assert (
        not study["recommended"] and "No setting has at least 1e+09 FPS" in (tmp_path / "a.html").read_text()
    )
    assert [path.name for path in tmp_path.iterdir()] == ["a.html"]


def test_the_recommended_command_gives_the_trials_score(swept, workspace, command):
    trial = by_setting(swept[1], "noisy")['["align-skip", {"tau1": 0.05, "tau2": "inf", "r": 4}]']
    words = [
        str(workspace / "coco") if word == "YOUR_IMAGES" else word for word in shlex.split(trial["command"])
    ]
    result = command(*words[1:], "device=cpu", "--domains", "gaussian_noise,clean", "--store", swept[0])
    assert result["params"] == trial["params"] | {"stream": "target"}
    assert result["mAP"] == pytest.approx(trial["metrics"]["mAP"], abs=2e-3)


def test_a_study_that_is_running(workspace, tmp_path, command):
    study = planned("sweep_skip", json.loads((workspace / "sweep.yaml").read_text()), tmp_path)
    SummaryWriter(study)
    result = command("report", "--store", tmp_path)
    assert (
        result["studies"][0]["running"] and "No trial has finished yet" in Path(result["report"]).read_text()
    )
    for stage in (*study.plan.missing_shards(), *study.plan.missing_statistics()):
        stage.build(study.plan.store)
    for _ in range(2):
        run_family(study.search.take_family(), study.plan.streams["noisy"], study.plan.store)
    page = Path(command("report", "--store", tmp_path)["report"]).read_text()
    assert all(said in page for said in ("2 trial(s) have finished", "Best so far", "2 finished, 3 planned"))


def test_a_study_whose_trials_all_failed_says_so_and_why(workspace, tmp_path):
    study = planned("sweep_skip", json.loads((workspace / "sweep.yaml").read_text()), tmp_path)
    while trial := study.search.take():
        study.search.finish(trial.id, {"error": "the disk <b>is</b> full"})
    for stage in study.plan.missing_shards():
        stage.build(study.plan.store)
    page = Path(SummaryWriter(study).write_report()[0]["report"]).read_text()
    assert "No trial finished" in page and page.count("failed: the disk &lt;b&gt;is") == 5


def test_figures_and_tables_are_kept_for_a_paper(swept):
    folder = Path(swept[1]["report"]).parent
    assert (folder / "figures/thresholds.pdf").read_bytes().startswith(b"%PDF")
    assert "Loss / in-domain gap" in (folder / "figures/timeline.svg").read_text()
    rows = list(csv.DictReader((folder / "tables/stream-noisy.csv").read_text().splitlines()))
    assert sorted(row["Mean"] for row in rows) == sorted(
        f"{100 * trial['metrics']['mAP']:.1f}" for trial in by_setting(swept[1], "noisy").values()
    )


def test_optuna_dashboard_opens_the_study(swept):
    import optuna_dashboard
    from optuna_dashboard._storage_url import get_storage

    application = optuna_dashboard.wsgi(get_storage(str(Path(swept[1]["report"]).with_name("optuna.log"))))

    def get(path):
        setup_testing_defaults(request := {"PATH_INFO": path})
        return json.loads(b"".join(application(request, lambda *response: None)))

    studies = {each["study_name"]: each["study_id"] for each in get("/api/studies")["study_summaries"]}
    found = get(f"/api/studies/{studies['test (validation)']}")["trials"]
    expected = [
        each for each in by_setting(swept[1], "other").values() if each["params"]["method"] == "align-skip"
    ]
    assert [each["values"] for each in found] == [
        [each["metrics"][name] for name in ("mAP", "fps")] for each in expected
    ]
    assert len(found) == 8 and {each["name"] for each in found[0]["params"]} == {
        "method",
        "tau1",
        "tau2",
        "r",
    }


def test_a_settings_importance_is_its_share_of_an_additive_variance():
    a, b = np.array(list(itertools.product([0, 1, 2], [0, 1, 2]))).T
    assert [explained_share(each.tolist(), 3 * a + b) for each in (a, b)] == pytest.approx([0.9, 0.1])
    assert explained_share(a.tolist(), [0.1] * 9) == 0
    used, unused = np.random.default_rng(0).random((2, 500))
    assert explained_share(used.tolist(), used) > 0.95 and explained_share(unused.tolist(), used) < 0.05


@given(st.text('=+-@ \t\r\n1a,"_%\\{}&[', max_size=8))
def test_no_cell_is_a_formula_or_latex_code(text):
    table = Table(["a", "b"], [[text, "-1.5"]])
    _, (cell, number) = csv.reader(as_csv(table).splitlines(keepends=True))
    assert number == "-1.5" and (not cell.lstrip().startswith(tuple("=+-@")) or set(cell[1:]) <= set("1,"))
    line = as_latex(table).splitlines()[4].removesuffix(r" & -1.5 \\")
    for escaped in (r"\textbackslash{}", "{[}", *(f"\\{sign}" for sign in "_%{}&")):
        line = line.replace(escaped, "")
    assert not set(line) & set("_%\\{}&[")
