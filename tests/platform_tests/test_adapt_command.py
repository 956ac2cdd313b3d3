import json
import sys

import av
import numpy as np
import pytest

import miniatures
from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods.direct import Direct, DirectSettings
from ctaod_core.data.reading import read_dataset
from ctaod_core.data.streams import corrupted_segment
from ctaod_platform.cli import main
from support import DETR, FP32, ROOT, run, scenes


def test_adapt_prints_one_json_value_with_the_promised_keys(workspace):
    arguments = ["--detector", "model.safetensors", "--source", "coco", "--target", "coco", "--limit", 10]
    options = ["--domains", "Fog, clean", "--method", "evenly-skip", "--set", "every=2", "--json"]
    result = json.loads(
        run([sys.executable, "-m", "ctaod_platform", "adapt", *arguments, *options], cwd=workspace).stdout
    )
    assert [(domain["name"], domain["images"], domain["backward_steps"]) for domain in result["domains"]] == [
        ("fog", 10, 2),
        ("clean", 10, 1),
    ]
    assert result["mAP"] == pytest.approx(sum(domain["mAP"] for domain in result["domains"]) / 2)
    assert result["backward_steps"] == 3
    assert result["fps"] == pytest.approx(20 / sum(domain["seconds"] for domain in result["domains"]))
    assert result["peak_memory_mb"] > 100


def test_adapt_prints_a_table_for_people(workspace, capfd):
    arguments = ["--detector", workspace / "model.safetensors", "--target", workspace / "coco", "--limit", 4]
    assert main(["adapt", *map(str, arguments), "--method", "direct"]) == 0
    header, _, row, _, total = capfd.readouterr().out.splitlines()
    assert header.split()[1:8:2] == ["Domain", "Images", "mAP", "AP50"]
    assert total.startswith(f"direct: mAP {row.split()[5]}, 0 updates")


def test_adapt_says_how_often_it_corrected_and_where_the_output_is(workspace, capfd, tmp_path):
    arguments = ["--detector", workspace / "model.safetensors", "--target", workspace / "coco", "--limit", 8]
    arguments += ["--source", workspace / "coco", "--output", tmp_path, "--set", "min_shift=-9"]
    assert main(["adapt", *map(str, arguments)]) == 0
    *_, total, place = capfd.readouterr().out.splitlines()
    assert "corrected 2 of 2 batches" in total and place == f"The detections are in {tmp_path}"


def test_cached_shards_score_exactly_as_corrupting_in_memory(command, workspace, trained):
    arguments = [
        "--detector",
        workspace / "model.safetensors",
        "--target",
        workspace / "coco/annotations/instances_train2017.json",
    ]
    result = command(
        "adapt",
        *arguments,
        "--domains",
        "snow",
        "--method",
        "direct",
        "--set",
        "precision=fp32",
        "severity=1",
        "device=cpu",
    )
    segment = corrupted_segment(read_dataset(workspace / "coco", split="train"), "snow", severity=1)
    (expected,) = run_stream(Direct(trained, DirectSettings(), Context(FP32)), [segment])
    assert result["mAP"] == pytest.approx(expected.scores["mAP"], abs=1e-9) and result["mAP"] > 0.01


def test_list(command):
    assert {"direct", "align", "align-skip"} <= set(command("list", "methods"))
    assert DETR in command("list", "detectors")


@pytest.mark.slow
@pytest.mark.parametrize(("short_side", "reference"), [(384, 0.3677), (800, 0.4835)])
def test_detr_scores_as_it_does_with_its_own_processor(command, samples, short_side, reference):
    """The references are transformers' pipeline in fp32 at batch size 1, scored by pycocotools."""
    coco = samples / "data/coco"
    arguments = [
        "--source",
        coco,
        "--target",
        coco,
        "--domains",
        "clean",
        "--limit",
        100,
        "--short-side",
        short_side,
    ]
    assert command("adapt", "--detector", DETR, "--method", "direct", *arguments)["mAP"] == pytest.approx(
        reference, abs=0.01
    )


def test_a_video_is_adapted_on_without_labels(command, refusal, workspace, tmp_path):
    video = miniatures.video(tmp_path / "drive.mp4", [frame.image for frame in miniatures.frames(6)])
    model, source = workspace / "model.safetensors", workspace / "coco/train2017"
    adapt = ["adapt", "--detector", model, "--source", source, "--output", tmp_path]
    result = command(*adapt, "--target", video)
    assert (result["mAP"], result["params"]["method"]) == (None, "equalise")
    assert {each["image_id"] for each in json.loads((tmp_path / "clean.json").read_text())} == set(range(6))
    with av.open(str(tmp_path / "clean.mp4")) as annotated:
        assert (annotated.streams.video[0].average_rate, len(list(annotated.decode()))) == (10, 6)
    assert "would replace it" in refusal(*adapt, "--target", tmp_path / "clean.mp4")
    filmed = miniatures.video(tmp_path / "clean.mp4", [frame.image for frame in miniatures.frames(12)])
    assert "would replace it" in refusal(*adapt, "--target", video, "--source", filmed)
    assert "needs labels" in refusal(*adapt, "--target", video, "--method", "align")


def test_a_source_whose_labels_are_not_read_may_have_other_classes(command, refusal, workspace, tmp_path):
    miniatures.coco(tmp_path / "source", miniatures.frames(12), "train")
    path = tmp_path / "source/annotations/instances_train2017.json"
    path.write_text(path.read_text().replace('"person"', '"apple"').replace('"car"', '"pear"'))
    adapt = ["adapt", "--detector", workspace / "model.safetensors", "--source", tmp_path / "source"]
    adapt += ["--target", workspace / "coco", "--limit", 4]
    assert command(*adapt)["forward_steps"] == 1
    assert "none of its classes" in refusal(*adapt, "--method", "align")


def test_the_video_of_a_folder_shows_each_confident_box(command, workspace, tmp_path):
    (folder := tmp_path / "frames").mkdir()
    originals = [
        scenes(3).image(row).resize(size) for row, size in enumerate([(383, 255), (192, 128), (255, 255)])
    ]
    for number, image in enumerate(originals):
        image.save(folder / f"{number}.png")
    model = workspace / "model.safetensors"
    command("adapt", "--detector", model, "--method", "direct", "--target", folder, "--output", tmp_path)
    with av.open(str(tmp_path / "clean.mp4")) as annotated:
        frames = [np.asarray(frame.to_image(), float) for frame in annotated.decode()]
    assert [frame.shape for frame in frames] == [(256, 384, 3)] * 3
    change = np.abs(frames[1] - np.asarray(originals[1].resize((384, 256)))).max(2)
    found = [
        each for each in json.loads((tmp_path / "clean.json").read_text()) if each["image_id"] == "1.png"
    ]
    x, y, width, height = (round(2 * side) for side in max(found, key=lambda each: each["score"])["bbox"])
    assert change[y + height - 2 : y + height + 2, x : x + width].max(0).mean() > 25 > 4 * np.median(change)


def test_the_python_example_in_the_docs(workspace):
    example = (ROOT / "docs/adaptation.md").read_text().split("```python")[1].split("```")[0]
    lines = [line.split() for line in run([sys.executable, "-c", example], cwd=workspace).stdout.splitlines()]
    assert [line[0] for line in lines] == ["fog", "clean"] and float(lines[1][1]) > 0.1
