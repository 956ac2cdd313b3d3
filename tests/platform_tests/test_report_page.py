"""The HTML report in a real browser, against what the store holds."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from ctaod_dashboards.tradeoff import trial_label
from support import TINY_MODEL, TINY_TRAINING, planned, rewrite, run_without_ray, scenes

HOSTILE = "</script><script>alert(1)</script><img src=x onerror=alert(1)> =1+1 a_b 5%"


def plotted(page, figure, mark):
    """The data behind the marks that a figure has drawn, once it has drawn any."""
    marks = page.locator(f"article:visible figure[data-name='{figure}'] .mark-{mark}.role-mark > *")
    marks.first.wait_for(state="attached")
    return marks.evaluate_all("marks => marks.map(mark => mark.__data__.datum)")


def choose(page, figure, label):
    place = page.locator(f"article:visible figure[data-name='{figure}']")
    place.locator("svg").first.evaluate("old => old.classList.add('old')")
    place.locator("select").select_option(label=label)
    place.locator("svg:not(.old) .role-mark > *").first.wait_for(state="attached")


def downloaded(page, button):
    with page.expect_download() as download:
        button.click()
    return Path(download.value.path()).read_bytes()


def stored(store, trial, name):
    return pyarrow.parquet.read_table(store / "trials" / trial["id"] / name).to_pydict()


def test_the_page_opens_with_the_answer_and_plots_the_stored_values(swept, tab):
    store, summary = swept
    page = tab(Path(summary["report"]).as_uri())
    results = {
        trial["id"]: json.loads((store / "trials" / trial["id"] / "result.json").read_text())
        for trial in summary["trials"]
    }
    on_stream = [each for each in results.values() if each["params"]["stream"] == "noisy"]
    chosen = results[summary["recommended"]["trials"][0]]
    answer = page.locator("article > *").first.inner_text()
    gain = [f"{100 * value:+.1f}" for value in summary["recommended"]["gain"].values()]
    for said in (
        f"tau1={chosen['params']['tau1']:.4}".removesuffix(".0"),
        *gain,
        "validation streams",
        "ctaod adapt",
    ):
        assert said in answer

    found = {(each["mAP"], each["fps"]) for each in plotted(page, "map-against-fps", "symbol")}
    assert found == {(round(100 * e["metrics"]["mAP"], 2), round(e["metrics"]["fps"], 3)) for e in on_stream}
    front = [(a, b) for a, b in found if not any(x >= a and y >= b and (x, y) != (a, b) for x, y in found)]
    assert {(e["mAP"], e["fps"]) for e in plotted(page, "map-against-fps", "symbol") if e["front"]} == set(
        front
    )

    choose(page, "thresholds", "Updates (% of batches), noisy (reported)")
    skipping = [each for each in on_stream if each["params"]["method"] == "align-skip"]
    cells = plotted(page, "thresholds", "rect")
    assert len({(cell["tau1"], cell["tau2"]) for cell in cells}) == 4
    for cell in cells:
        own = [e for e in skipping if all(float(e["params"][n]) == float(cell[n]) for n in ("tau1", "tau2"))]
        assert cell["value"] == pytest.approx(
            100 * np.mean([e["metrics"]["update_share"] for e in own]), abs=0.01
        )
    sizes = {each["params"]["r"]: each["metrics"]["trained_parameters"] for each in skipping}
    assert {each["r"]: each["value"] for each in plotted(page, "r-against-parameters", "symbol")} == sizes
    assert {each["setting"] for each in plotted(page, "importance", "rect")} == {"tau1", "tau2", "r"}

    label = "align-skip tau1=0.05 tau2=1.5 r=4 on noisy"
    choose(page, "timeline", label)
    (chosen,) = [trial for trial in summary["trials"] if trial_label(trial) == label]
    steps = stored(store, chosen, "steps.parquet")
    assert {each.get("gap_ratio") for each in plotted(page, "timeline", "rule")} == {0.05, None}
    lines = page.locator("figure[data-name='timeline'] .mark-line.role-mark > path").evaluate_all(
        "paths => paths.map(path => path.__data__.mark.items.map(item => item.datum))"
    )
    expected = {**steps, "updates": np.cumsum(steps["updated"])}
    for line, name in zip(lines, ("gap_ratio", "rise_ratio", "updates"), strict=True):
        assert [point[name] for point in line] == pytest.approx(list(expected[name]), rel=1e-5)
    scores = [each["mAP"] for each in plotted(page, "timeline", "rule") if each.get("run") == "Adapted"]
    assert scores == [round(100 * domain["mAP"], 2) for domain in chosen["domains"]]
    assert not page.problems


def test_the_gallery_and_the_downloads(swept, tab):
    store, summary = swept
    page = tab(Path(summary["report"]).as_uri())
    gallery = page.locator(".gallery")
    gallery.locator("select").select_option(label="clean")
    direct = next(
        t for t in summary["trials"] if (t["params"]["method"], t["params"]["stream"]) == ("direct", "noisy")
    )
    row, boxes = (
        int(gallery.locator(".image-name").inner_text()) - 1,
        stored(store, direct, "predictions-1.parquet"),
    )
    counts = []
    for least in (0.1, 0.9):
        gallery.get_by_role("slider").fill(str(least))
        truth, found, _ = (
            panel.locator(".box").evaluate_all("all => all.map(box => +box.getAttribute('x'))")
            for panel in gallery.locator("svg").all()
        )
        own = scenes(24).objects_of(row)
        assert truth == pytest.approx(own.xyxy[~own.ignore, 0], abs=0.06)
        kept = (np.array(boxes["image"]) == row) & (np.array(boxes["score"]) >= least)
        assert sorted(found) == pytest.approx(sorted(np.array(boxes["x1"])[kept]), abs=0.06)
        counts.append(len(found))
    assert counts[0] > counts[1] and gallery.locator("text").count()
    gallery.get_by_label("Labels").uncheck()
    assert not gallery.locator("text").count()

    table = page.locator(".table").first
    shown = table.locator("tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    text = {
        name: downloaded(page, table.get_by_text(name)).decode("utf-8-sig")
        for name in ("CSV", "Markdown", "LaTeX")
    }
    assert list(csv.reader(text["CSV"].splitlines())) == shown
    assert [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text["Markdown"].splitlines()[2:]
    ] == shown[1:]
    assert text["LaTeX"].count(r"\\") == len(shown) and r"gaussian\_noise" in text["LaTeX"]
    figure = page.locator("figure").first
    assert b"images per second" in downloaded(page, figure.get_by_role("button", name="SVG"))
    assert downloaded(page, figure.get_by_role("button", name="PNG")).startswith(b"\x89PNG")
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("getSelection().toString()").startswith("ctaod adapt --detector ")
    assert not page.problems


def test_nothing_overflows_a_phone(swept, tab):
    page = tab(Path(swept[1]["report"]).as_uri(), width=375)
    plotted(page, "timeline", "line")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    widths = page.locator(".plot").evaluate_all("all => all.map(plot => plot.scrollWidth - plot.clientWidth)")
    assert len(widths) == 7 and max(widths) <= 1


def test_a_study_on_splits_beside_a_sweep(swept, tab, command):
    values = {
        "name": "splits",
        "splits": {
            "name": "synthetic-density",
            "sources": {"scenes": {"images": 20, "split": "train"}},
            "targets": {"name": "crowded", "scenes": {"images": 6, "pedestrians": 9}},
        },
        "model": {**TINY_MODEL, "score_threshold": 0},
        "training": {**TINY_TRAINING, "steps": 30},
        "search": {"clusters": [1, 4]},
        "seeds": 0,
    }
    summary, _ = run_without_ray(planned("sweep_rapt", values, swept[0]))
    page = tab(Path(command("report", "test", "SPLITS", "--store", swept[0])["report"]).as_uri())
    assert page.locator(".table").first.locator("tbody th").all_inner_texts() == [
        "test",
        "splits, synthetic-density",
    ]
    page.get_by_label("Study").select_option(label="splits")
    plain, *rapt = summary["trials"]
    for figure, metric in (("clusters-against-map", "mAP"), ("clusters-against-miss-rate", "miss_rate")):
        assert [(each["clusters"], each["value"]) for each in plotted(page, figure, "symbol")] == [
            (trial["varied"]["clusters"], round(100 * trial["metrics"][metric], 2)) for trial in rapt
        ]
        assert plotted(page, figure, "rule")[0]["value"] == round(100 * plain["metrics"][metric], 2)
    plotted(page, "miss-rate-curves", "line")
    curves = page.locator("figure[data-name='miss-rate-curves'] .role-mark > path").evaluate_all(
        "paths => paths.map(path => path.__data__.mark.items.map(item => item.datum.missed))"
    )
    assert any(
        np.exp(np.log(each).mean()) == pytest.approx(100 * plain["metrics"]["miss_rate"], abs=0.02)
        for each in curves
    )
    bars = plotted(page, "weights", "rect")
    shares, centres = np.array([[bar["share"] / 100, (bar["from"] + bar["to"]) / 2] for bar in bars]).T
    assert (shares.sum(), shares @ centres) == pytest.approx((1, 1), abs=0.04)
    assert np.sqrt(shares @ (centres - 1) ** 2) == pytest.approx(
        rapt[0]["metrics"]["weight_spread"], rel=0.15
    )
    assert not page.problems


def test_names_from_users_files_stay_text(swept, tab, command, tmp_path, copy_of):
    """Configs refuse such names for streams, so they are put into a stored study."""
    store = copy_of(swept[0])
    folder = store / "studies" / swept[1]["id"]
    for name in ("summary.json", "samples.json", "study.json"):
        text = (folder / name).read_text()
        for old, new in (
            ("test", HOSTILE),
            ("car", f"{HOSTILE}!"),
            ("evenly-skip", "=1+1_%"),
            ("noisy", f"{HOSTILE}?"),
        ):
            text = text.replace(f'"{old}"', json.dumps(new))
        text = re.sub(r'"dataset": "[^"]*"', f'"dataset": {json.dumps(HOSTILE)}', text)
        rewrite(folder / name, text)
    page = tab(
        Path(
            command("report", swept[1]["id"], "--store", store, "--output", tmp_path / "a.html")["report"]
        ).as_uri()
    )
    page.on("dialog", lambda dialog: page.problems.append("a script ran"))
    assert "=1+1_%" in {each["method"] for each in plotted(page, "map-against-fps", "symbol")}
    assert page.title() == page.locator("h1").inner_text() == HOSTILE and not page.locator("img").count()
    assert f"images of {HOSTILE}" in page.locator(".provenance").inner_text()
    assert f"{HOSTILE}!" in page.locator(".gallery .box title").all_text_contents()
    table = page.locator(".table").first
    assert b"\n'=1+1_% " in downloaded(page, table.get_by_text("CSV"))
    assert rb"=1+1\_\% " in downloaded(page, table.get_by_text("LaTeX"))
    assert not page.problems
