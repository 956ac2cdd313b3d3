"""`ctaod score` against the official evaluators' values, and on detections as people write them."""

import gzip
import json

import numpy as np
import pytest

import miniatures
from ctaod_core.data.class_maps.coco_names import COCO_IDS
from ctaod_platform.cli import main
from miniatures import put


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))


@pytest.fixture(scope="module")
def folder(samples):
    return samples / "formats/metrics"


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def close(value):
    return pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize("name", ["citypersons/dets_a.json.gz", "citypersons/dets_b.json.gz"])
@pytest.mark.parametrize("truth", ["citypersons/val_gt.json.gz", "../citypersons/anno_val.mat"])
def test_citypersons(command, folder, expected, name, truth):
    found = command("score", folder / truth, folder / name, "--metric", "miss-rate")
    for subset, values in expected[name]["results"].items():
        assert (found[subset], found["objects"][subset]) == (close(values["mr2"]), values["n_gt"])
        assert found["miss_rates"][subset] == close(values["miss_rates"])


def test_a_top_false_positive_does_not_wrap_around(command, folder, expected, tmp_path):
    truth, values = load(folder / "citypersons/val_gt.json.gz"), expected["citypersons_wraparound_bug"]
    truth["images"] = [each for each in truth["images"] if each["id"] <= 50]
    truth["annotations"] = [each for each in truth["annotations"] if each["image_id"] <= 50]
    detections = [each for each in load(folder / "citypersons/dets_a.json.gz") if each["image_id"] <= 50]
    false = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 25, 60], "score": 2.0}
    for extra, key in (([], "official_without_fp"), ([false], "correct_with_fp")):
        files = put(tmp_path / "truth.json", truth), put(tmp_path / "found.json", detections + extra)
        assert command("score", *files, "--metric", "miss-rate")["reasonable"] == close(values[key])


def test_crowdhuman(command, folder, expected):
    values = expected[name := "crowdhuman_protocol/dets.odgt.gz"]
    found = command("score", folder / values["gt"], folder / name, "--metric=miss-rate", "--rules=crowdhuman")
    assert (found["all"], found["AP50"]) == close((values["mr2"], values["ap50"]))
    assert (found["images"], found["objects"]["all"]) == (values["n_images"], values["n_gt"])


def test_ecp(command, folder, expected, tmp_path):
    detections = []
    for frame in load(folder / (name := "ecp_protocol/frames.json.gz")):
        put(tmp_path / "val/city" / frame["name"].replace(".png", ".json"), frame["gt"])
        for each in frame["det"]["children"]:
            box = miniatures.xywh([each[corner] for corner in ("x0", "y0", "x1", "y1")])
            detections.append(
                {"image_id": frame["name"], "category_id": 1, "bbox": box, "score": each["score"]}
            )
    files = tmp_path / "val", put(tmp_path / "found.json", detections)
    found = command("score", *files, "--metric", "miss-rate", "--rules", "ecp")
    for subset, values in expected[name]["results"].items():
        subset = subset.replace("occluded", "heavy")
        assert (found[subset], found["objects"][subset]) == (close(values["mr2"]), values["n_gt"])


@pytest.mark.parametrize("name", ["coco/fakebbox100_results.json.gz", "coco/bdd_dets.json.gz"])
def test_coco(command, folder, expected, name):
    values = expected[name]
    found = command("score", folder / values["gt"], folder / name)
    for key, ours in (("all_classes", found), ("person_only", found["classes"].get("person"))):
        for metric, value in values.get(key, {}).items():
            assert ours["mAP" if metric == "AP" else metric] == close(value)


def test_a_detector_that_counts_cocos_classes_from_zero(command, refusal, folder, expected, tmp_path):
    values = expected[name := "coco/fakebbox100_results.json.gz"]
    indexed = [{**each, "category_id": COCO_IDS.index(each["category_id"])} for each in load(folder / name)]
    files = folder / values["gt"], put(tmp_path / "found.json", indexed)
    assert "--category-ids" in refusal("score", *files)
    assert command("score", *files, "--category-ids", "coco80")["mAP"] == close(values["all_classes"]["AP"])


FRAMES = miniatures.frames(6)
PERFECT = [
    {"image_id": number, "category_id": label, "bbox": miniatures.xywh(box), "score": 0.9}
    for number, frame in enumerate(FRAMES)
    for label, *box in frame.boxes
]


@pytest.fixture
def kitti(tmp_path):
    miniatures.kitti(tmp_path / "kitti", FRAMES)
    return tmp_path / "kitti"


@pytest.mark.parametrize("spelling", ["{}", "{:06d}", "{:06d}.png", "C:\\kitti\\{:06d}.png"])
@pytest.mark.parametrize("metric", ["coco", "voc"])
def test_images_and_classes_go_by_any_of_their_names(command, kitti, tmp_path, spelling, metric):
    named = [{**each, "image_id": spelling.format(each["image_id"])} for each in PERFECT]
    found = command("score", kitti, put(tmp_path / "found.json", named), "--metric", metric)
    assert (found["AP50"], found["classes"]["Pedestrian"]["AP50"]) == close((1, 1))
    assert found["classes"]["Tram"]["AP50"] is None


def test_no_detections_and_empty_subsets(command, kitti, tmp_path):
    nothing = put(tmp_path / "found.json", [])
    assert (
        command("score", kitti, nothing)["mAP"]
        == command("score", kitti, nothing, "--metric=voc")["AP50"]
        == 0
    )
    found = command("score", kitti, nothing, "--metric", "miss-rate")
    assert (found["all"], found["heavy"], found["objects"]["heavy"]) == (1, None, 0)


def test_a_class_that_the_detector_lacks_is_reported_and_not_scored(command, tmp_path):
    miniatures.yolo(tmp_path / "own", FRAMES)
    put(tmp_path / "own/data.yaml", "names: [automobile, person]")
    ids = {"car": 3, "person": 1}
    detections = [
        {**each, "image_id": f"frame {each['image_id']}", "category_id": ids[each["category_id"]]}
        for each in PERFECT
    ]
    arguments = "score", tmp_path / "own", put(tmp_path / "found.json", detections), "--category-ids=coco91"
    found = command(*arguments)
    assert (found["mAP"], found["unmatched_classes"]) == (close(1), ["automobile"])
    found = command(*arguments, "--class-map", put(tmp_path / "map.yaml", "Automobile: car"))
    assert (found["classes"]["car"]["mAP"], found["unmatched_classes"]) == (close(1), [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 77}, "detection 3: its image_id 77 is not an image"),
        ({"category_id": 77}, "detection 3: its category_id 77"),
        ({"bbox": [1, 2, np.nan, 4]}, "detection 3: its bbox [1.0, 2.0, nan, 4.0]"),
        ({"bbox": [1, 2, 3]}, "detection 3: Expected `array` of length 4"),
        ({"bbox": [1, 2, -3, 4]}, "detection 3: its bbox [1.0, 2.0, -3.0, 4.0]"),
        ({"score": None}, "detection 3: Expected `float`, got `null` - at `$.score`"),
    ],
)
def test_a_bad_detection_is_named(refusal, kitti, tmp_path, change, message):
    path = put(tmp_path / "found.json", [*PERFECT[:3], PERFECT[3] | change, *PERFECT[4:]])
    assert f"{path}: {message}" in refusal("score", kitti, path)


def test_a_file_that_is_cut_short_is_named(refusal, kitti, tmp_path):
    text = json.dumps(PERFECT).encode()
    for path in (
        put(tmp_path / "a.json", text[:-40]),
        put(tmp_path / "a.json.gz", gzip.compress(text)[:-40]),
    ):
        assert str(path) in refusal("score", kitti, path)


def test_what_adapt_writes_scores_as_adapt_did(command, workspace, tmp_path):
    options = "--method", "direct", "--output", tmp_path
    adapted = command(
        "adapt", "--detector", workspace / "model.safetensors", "--target", workspace / "coco", *options
    )
    assert command("score", workspace / "coco", tmp_path / "clean.json")["mAP"] == close(adapted["mAP"])
    assert adapted["mAP"] > 0.1


def test_the_car_map_scores_cars_alone(command, refusal, kitti, tmp_path):
    cars = put(tmp_path / "found.json", [each for each in PERFECT if each["category_id"] == "car"])
    assert command("score", kitti, cars, "--class-map", "car")["mAP"] == close(1)
    own = put(tmp_path / "map.yaml", 'Van: car\n"*": drop')
    assert command("score", kitti, cars, "--class-map", own)["mAP"] == close(1)
    assert "none of its classes (Car)" in refusal(
        "score", kitti, cars, "--class-map", put(own, 'Car: carr\n"*": drop')
    )


def test_caltechs_border_is_that_of_each_image(command, folder):
    files = folder / "citypersons/val_gt.json.gz", folder / "citypersons/dets_a.json.gz"
    assert command("score", *files, "--metric=miss-rate", "--rules=caltech")["objects"]["reasonable"] > 1400


def test_positions_need_one_order_and_odgt_sizes_are_checked(command, refusal, kitti, tmp_path):
    counted = put(tmp_path / "found.json", [{**each, "image_id": each["image_id"] + 1} for each in PERFECT])
    assert command("score", kitti, counted, "--image-ids=position")["mAP"] == close(1)
    truth = put(tmp_path / "val.odgt", '{"ID": "1,10a", "gtboxes": []}\n{"ID": "1,9fa", "gtboxes": []}')
    assert "no one order" in refusal("score", truth, counted, "--image-ids=position")
    found = put(tmp_path / "found.odgt", '{"ID": "1,9fa", "width": 0, "height": 0, "dtboxes": []}')
    assert "line 1: 0x0 is not the size" in refusal("score", truth, found)


@pytest.mark.parametrize(
    ("detections", "remark"),
    [
        (PERFECT, ""),
        ([{**each, "category_id": 1} for each in PERFECT], "Read the category ids 1 as Car"),
        ([each for each in PERFECT if each["category_id"] == "car"], "No detection is of Pedestrian"),
        ([each for each in PERFECT if each["image_id"] < 2], "of 6 images have detections"),
        ([{**each, "bbox": [0.1, 0.1, 0.2, 0.2]} for each in PERFECT], "Next to nothing matches"),
    ],
)
def test_a_doubtful_score_comes_with_a_note(capfd, kitti, tmp_path, detections, remark):
    assert main(["score", str(kitti), str(put(tmp_path / "found.json", detections))]) == 0
    out, err = capfd.readouterr()
    assert "label_2 (kitti)" in out and remark in err and bool(err) == bool(remark)
