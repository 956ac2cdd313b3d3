"""The API for a user's own program."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import miniatures
from ctaod_core.adaptation.bundle import Bundle
from ctaod_core.adaptation.statistics import SampleSettings, source_sample
from ctaod_core.data.reading import read_dataset
from ctaod_core.detectors.checkpoints import detector_bytes
from ctaod_core.errors import InputError
from ctaod_core.live import AdaptiveDetector
from support import DETR, ROOT, run, scenes, tiny_detector

NIGHT = [scenes(12, time_of_day="night").image(row) for row in range(12)]


def assert_equal(found, expected):
    assert sum(len(boxes.scores) for boxes in expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert all(np.array_equal(*pair) for pair in zip(ours, theirs, strict=True))


def test_every_form_of_a_frame_gives_the_same_boxes(trained, tmp_path):
    detector, frame = AdaptiveDetector(trained, method="direct"), scenes(1).image(0).resize((288, 192))
    frame.save(tmp_path / "frame.png")
    flipped = np.asarray(frame)[..., ::-1].copy()  # as OpenCV has it
    forms = [
        tmp_path / "frame.png",
        frame.convert("RGBA"),
        flipped[..., ::-1],
        pil_to_tensor(frame),
        to_tensor(frame),
    ]
    assert_equal([detector(form) for form in forms], [boxes := detector(frame)] * len(forms))
    truth = 1.5 * scenes(1).objects_of(0).xyxy
    assert np.abs(truth - boxes.above(0.5).xyxy[0]).max(1).min() < 15
    assert 0 < len(boxes.above(0.5).names) < len(boxes.names) and detector([]) == []


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (None, "not NoneType"),
        (np.zeros((3, 40, 50), np.uint8), r"shape \(3, 40, 50\)"),
        (torch.zeros(2, 3, 40, 50), "as a list"),
        (np.zeros((0, 4, 3), np.uint8), "shape"),
        (np.full((40, 50, 3), 200.0), "floats from 0 to 1"),
        ("absent.png", r"absent\.png"),
    ],
)
def test_a_wrong_frame_is_explained(frame, cause, trained):
    with pytest.raises(InputError, match=cause):
        AdaptiveDetector(trained, method="direct")(frame)


def test_wrong_arguments_are_explained(trained, workspace):
    for arguments, cause in (
        ({}, "needs `source`"),
        ({"source": workspace / "coco", "strenght": 1}, "did you mean 'strength'"),
        ({"source": workspace / "coco/train2017", "method": "align"}, "needs a source with labels"),
        ({"method": "direct", "batch_size": 0}, "batch_size"),
        ({"method": "direct", "device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ):
        with pytest.raises(InputError, match=cause):
            AdaptiveDetector(trained, **arguments)


@pytest.mark.parametrize("method", ["equalise", "align"])
def test_a_saved_detector_goes_on_as_it_would_have(method, workspace, tmp_path):
    weights = shutil.copy(workspace / "model.safetensors", tmp_path)
    detector = AdaptiveDetector(weights, workspace / "coco", method=method)
    first = [detector(frame) for frame in NIGHT[:3]]
    detector.save(tmp_path / "saved")
    (tmp_path / "model.safetensors").unlink()
    detector(NIGHT[3:6])
    detector.save(tmp_path / "saved")
    loaded = AdaptiveDetector.load(shutil.move(tmp_path / "saved", tmp_path / "moved"))
    assert_equal([loaded(frame) for frame in NIGHT[6:]], [detector(frame) for frame in NIGHT[6:]])
    loaded.reset()
    assert_equal([loaded(frame) for frame in NIGHT[:3]], first)


def test_single_frames_wait_for_the_batch_that_a_method_learns_from(trained, workspace):
    single, batched = (
        AdaptiveDetector(trained, workspace / "coco", method="align", batch_size=4, precision="fp32")
        for _ in "ab"
    )
    memory = np.zeros_like(NIGHT[0])
    for frame in NIGHT[:9]:
        memory[:] = frame
        single(memory)
    batched(NIGHT[:4]), batched(NIGHT[4:8])
    torch.testing.assert_close(single.method.state_dict(), batched.method.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["equalise", "align"])
def test_the_callers_modes_change_nothing(method, trained, workspace):
    def boxes():
        detector = AdaptiveDetector(trained, workspace / "coco", method=method, source_images=20)
        return [detector(frame) for frame in NIGHT[:4]]

    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        found = boxes()
    assert_equal(found, boxes())


def test_a_video_as_source_is_read_in_one_pass(tmp_path):
    video = miniatures.video(tmp_path / "drive.mp4", [frame.image for frame in miniatures.frames(6)] * 6)
    sample = source_sample(read_dataset(video), SampleSettings(source_images=12))
    frames = [int(member) for member in sample.table["member"].to_pylist()]
    assert frames == sorted(frames) and frames[-1] > 24


def test_saving_follows_links_and_refuses_what_could_not_be_loaded(workspace, tmp_path):
    weights = shutil.copy(workspace / "model.safetensors", tmp_path)
    detector = AdaptiveDetector(weights, workspace / "coco", source_images=10)
    (tmp_path / "volume").mkdir()
    (link := tmp_path / "link").symlink_to(tmp_path / "volume")
    detector.save(link)
    with pytest.raises(InputError, match="has saved what it learnt"):
        replace(Bundle.read(tmp_path / "volume"), state=None).write(link)
    (tmp_path / "model.safetensors").write_bytes(detector_bytes(tiny_detector()))
    with pytest.raises(InputError, match=r"model\.safetensors: not the weights"):
        detector.save(tmp_path / "later")
    assert not any((tmp_path / "later").iterdir())


def test_a_bundle_is_never_mixed_up(trained, workspace, tmp_path):
    detector, saved = AdaptiveDetector(trained, workspace / "coco/train2017"), tmp_path / "saved"
    detector.save(saved)
    assert_equal([AdaptiveDetector.load(saved, trained)(NIGHT[0])], [detector(NIGHT[0])])

    def refused(cause, action, *arguments):
        with pytest.raises(InputError, match=cause):
            action(*arguments)

    refused("pass that model too", AdaptiveDetector.load, saved)
    refused("not the weights of this bundle", AdaptiveDetector.load, saved, tiny_detector())
    refused("not a bundle", AdaptiveDetector.load, tmp_path)
    refused("choose a new folder", detector.save, tmp_path)
    refused("choose a new folder", AdaptiveDetector(trained, method="direct").save, saved)
    (saved / "statistics.safetensors").write_bytes(b"cut")
    refused(r"statistics\.safetensors: it is damaged", AdaptiveDetector.load, saved, trained)
    (saved / "bundle.json").write_text(json.dumps({"version": 2}))
    refused("a newer ctaod", AdaptiveDetector.load, saved, trained)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_the_readmes_example(samples, tmp_path):
    (tmp_path / "clear-days").mkdir()
    for path in sorted((samples / "data/bdd100k/images").rglob("*.jpg"))[:10]:
        shutil.copy(path, tmp_path / "clear-days")
    shutil.copy(sorted((samples / "data/dawn").rglob("*.jpg"))[0], tmp_path / "frame.jpg")
    example = (ROOT / "README.md").read_text().split("```python")[1].split("```")[0]
    checks = "detector.save('saved'); import sys; assert not {'ray', 'mlflow'} & {*sys.modules}"
    assert "car" in run([sys.executable, "-c", example + checks], cwd=tmp_path).stdout
    assert json.loads((tmp_path / "saved/bundle.json").read_text())["weights"] == DETR
