"""The examples of docs/extending.md, installed and used as the page says."""

import json
import os
import re
import subprocess
import sys

import pytest

from support import ROOT, TINY_MODEL, TINY_TRAINING, run, scenes


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment that has the package."""
    package, site = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("site")
    for text, name in re.findall(
        r"```\w+\n(# (\S+)\n.*?)```", (ROOT / "docs/extending.md").read_text(), re.S
    ):
        (package / name).write_text(text)
    run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-index",
            "--no-build-isolation",
            "--target",
            site,
            package,
        ]
    )
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(ROOT / "tests")])}


def ctaod(environment, *arguments):
    return json.loads(run([sys.executable, "-m", "ctaod_platform", *arguments, "--json"], environment).stdout)


def test_a_method_from_outside_helps_on_a_format_from_outside(installed, workspace, tmp_path):
    dataset, lines = scenes(16), []
    for row in range(len(dataset)):
        dataset.image(row).point(lambda level: level // 4).save(tmp_path / f"{row}.png")
        own = dataset.objects_of(row)
        lines += [
            f"{row}.png {dataset.classes[label]} {' '.join(map(str, box))}"
            for label, box in zip(own.label, own.xyxy, strict=True)
        ]
    (tmp_path / "val.boxes").write_text("\n".join(lines))
    found = ctaod(installed, "inspect", tmp_path)
    assert (found["format"], found["boxes"]) == ("box-list", len(dataset.objects.label))
    adapt = [
        "adapt",
        "--detector",
        workspace / "model.safetensors",
        "--target",
        tmp_path,
        "--set",
        "batch_size=1",
    ]
    ours, direct = (ctaod(installed, *adapt, "--method", name)["mAP"] for name in ("brighten", "direct"))
    assert ours > direct + 0.05


def test_a_detector_from_outside_trains_in_a_study_and_loads(installed, tmp_path):
    split = {
        "name": "s",
        "classes": ["car", "person"],
        "sources": [{"scenes": {"images": 10, "split": "train"}}],
    }
    split["targets"] = [{"name": "t", "dataset": {"scenes": {"images": 4}}}]
    values = {
        "splits": [split],
        "model": TINY_MODEL,
        "training": TINY_TRAINING | {"steps": 3},
        "seeds": [0],
        "rows": ["gated+rapt"],
    }
    program = f"""
from pathlib import Path
from ctaod_core.detectors.loading import load_detector
from support import planned, run_without_ray
run_without_ray(planned("benchmark_generalization", {values!r}, store := Path({str(tmp_path)!r})))
models = map(load_detector, store.glob("models/*/model.*"))
print(*(model.gates.std().item() for model in models if hasattr(model, "gates")))
"""
    assert float(run([sys.executable, "-c", program], installed).stdout) > 0


def test_a_broken_plugin_is_named(installed, tmp_path):
    (tmp_path / "box_list.py").write_text("import absent_library")
    environment = {**installed, "PYTHONPATH": os.pathsep.join([str(tmp_path), installed["PYTHONPATH"]])}
    command = [sys.executable, "-m", "ctaod_platform"]
    done = subprocess.run([*command, "inspect", tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "format plugin box_list cannot be loaded: No module named" in done.stderr
    assert "align-skip" in run([*command, "list", "methods"], environment).stdout
