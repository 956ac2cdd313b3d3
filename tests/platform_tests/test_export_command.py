"""`ctaod export`: what a sweep chose runs elsewhere, and gives the trial's boxes."""

import json
import shutil
import sys

import numpy as np
import pytest

from ctaod_core.adaptation.bundle import Bundle
from ctaod_core.live import AdaptiveDetector
from ctaod_platform.cli import main
from ctaod_platform.stages.trial_files import read_predictions
from ctaod_platform.store import Store
from ctaod_platform.tracking.model import _load_pyfunc
from support import free_port, planned, run, run_without_ray, scenes, write_coco

THROUGH_OUR_API = """
from ctaod_core.live import AdaptiveDetector
detector = AdaptiveDetector.load(sys.argv[1])
detect = lambda frames: [boxes._asdict() for boxes in detector(frames)]
assert not {"ray", "mlflow", "ctaod_platform"} & {*sys.modules}
"""
THROUGH_MLFLOW = """
import mlflow
mlflow.set_tracking_uri(sys.argv[3])
detect = mlflow.pyfunc.load_model(sys.argv[1]).predict
"""
PROGRAM = """
import json, sys, numpy, PIL.Image
{}
frames = [numpy.asarray(PIL.Image.open(f"{{sys.argv[2]}}/{{row}}.png")) for row in range(14)]
found = [boxes for start in range(0, 14, 4) for boxes in detect(frames[start : start + 4])]
print(json.dumps(numpy.vstack([numpy.c_[each["xyxy"], each["scores"]] for each in found]).tolist()))
"""


@pytest.fixture(scope="module")
def study(workspace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    write_coco(folder / "night", scenes(14, time_of_day="night"))
    values = {
        "detector": shutil.copy(workspace / "model.safetensors", folder),
        "source": str(workspace / "coco"),
        "streams": [{"name": "night", "dataset": str(folder / "night"), "domains": "clean"}],
        "methods": ["equalise", {"method": "align-skip", "settings": {"tau1": 0.01, "preset": "released"}}],
        "seeds": [3],
    }
    return folder, run_without_ray(planned("benchmark_adaptation", values, folder / "store"))[0]


@pytest.mark.parametrize(
    ("method", "loader"),
    [("align-skip", THROUGH_OUR_API), ("equalise", THROUGH_MLFLOW)],
    ids=["api", "mlflow"],
)
def test_a_bundle_reproduces_its_trial_in_a_fresh_process(method, loader, study, command, tmp_path):
    folder, summary = study
    (trial,) = [each["id"] for each in summary["trials"] if each["params"]["method"] == method]
    export = ["export", "--trial", trial, "--store", folder / "store", "--output", tmp_path / "bundle"]
    exported = command(*export)
    assert command(*export) == exported and (tmp_path / "bundle/weights.safetensors").exists()
    place = exported["model" if loader == THROUGH_MLFLOW else "bundle"]
    arguments = [place, folder / "night/val2017", f"sqlite:///{folder}/store/mlflow.db"]
    found = json.loads(run([sys.executable, "-c", PROGRAM.format(loader), *arguments], cwd=tmp_path).stdout)
    expected = read_predictions(Store(str(folder / "store")), trial, 0)
    assert len(found) > 14 and np.array_equal(found, np.column_stack([expected.xyxy, expected.score]))


def test_the_mlflow_model_takes_json_and_a_single_frame(workspace, tmp_path):
    AdaptiveDetector(workspace / "model.safetensors", method="direct").save(tmp_path)
    predict, frame = _load_pyfunc(str(tmp_path)).predict, np.asarray(scenes(1).image(0))
    assert predict([frame.tolist()]) == predict(frame) == (found := predict([frame])) and found[0]["scores"]


def test_the_recommended_trial_is_exported_even_without_mlflow(
    swept, copy_of, refusal, tmp_path, monkeypatch, capfd
):
    store, summary = copy_of(swept[0]), swept[1]
    export = ["export", summary["id"], "--store", str(store), "--output", str(tmp_path / "bundle")]
    assert "No setting has at least" in refusal(*export, "--min-fps", 1e9)
    assert "unknown finished trial" in refusal(*export, "--trial", "abc")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    assert main([*export, "--json"]) == 1
    out, err = capfd.readouterr()
    assert json.loads(out)["trial"] in summary["recommended"]["trials"] and "not in MLflow" in err
    assert (
        summary["recommended"]["varied"].items() <= Bundle.read(tmp_path / "bundle").manifest.settings.items()
    )
