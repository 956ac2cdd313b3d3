"""Real annotation files against counts that were made without our readers."""

import shutil

import numpy as np
import pytest

from ctaod_core.data.indexing import files_key
from ctaod_core.data.inspection import counts
from ctaod_core.data.reading import read_all, read_dataset
from ctaod_core.metrics.coco import without_ignored_areas
from ctaod_core.metrics.predictions import Predictions


@pytest.mark.parametrize(
    ("path", "format", "images", "boxes", "ignored", "classes"),
    [
        ("data/coco/annotations/instances_val2017.json", "coco", 500, 4365, 55, {}),
        ("data/coco", "coco", 500 + 335, 4365 + 2828, 55 + 18, {}),
        ("data/bdd100k", "bdd100k", 300, 5267, 0, {"car": 2936, "person": 394}),
        ("data/kitti", "kitti", 75, 311 + 188, 188, {"Pedestrian": 36}),
        ("data/dawn", "voc", 258, 1786, 0, {"car": 1431, "person": 103}),
        ("data/dawn/Fog/Fog_YOLO_darknet", "yolo", 258, 1786, 0, {}),
        ("formats/coco", "coco", 100, 839, 9, {"person": 256}),
        ("formats/coco_pedestron", "coco", 4024, 7596, 4058, {"pedestrain": 7596}),
        ("formats/citypersons/val_gt.json.gz", "citypersons", 500, 5795, 2638, {}),
        ("formats/citypersons", "citypersons", 500, 5795, 2638, {"rider": 509, "person group": 226}),
        ("formats/bdd100k/scalabel_det.json", "bdd100k", 1, 4, 0, {"traffic sign": 4}),
        ("formats/bdd100k/track_sample_anns.json.gz", "bdd100k", 202, 3241, 132, {"car": 2726, "bus": 21}),
        ("formats/bdd100k/example_ignore_annotation.json", "bdd100k", 2, 2, 1, {"other person": 1}),
        ("formats/cityscapes", "cityscapes", 4, 47 + 1, 1, {"car": 39 + 1, "person": 4, "bicycle": 3}),
        ("formats/kitti", "kitti", 3, 10, 4, {"DontCare": 4, "Car": 2}),
        ("formats/crowdhuman", "crowdhuman", 3, 64, 7, {"person": 57, "mask": 7}),
        ("formats/voc", "voc", 20, 43, 5, {"person": 11, "aeroplane": 7}),
        ("formats/yolo", "yolo", 20, 43, 0, {"person": 11, "aeroplane": 7}),
        ("formats/widerperson", "widerperson", 5, 256, 3, {"partially visible": 129, "pedestrian": 124}),
        ("formats/caltech_bbgt", "caltech", 31, 58, 14, {"person": 44, "people": 12, "person?": 2}),
        ("formats/caltech_seq", "caltech", 3, 0, 0, {}),
        ("formats/ecp", "ecp", 1, 19, 0, {"pedestrian": 13, "rider": 6}),
        ("formats/wider_pedestrian", "wider-pedestrian", 200, 788 + 627, 627, {"pedestrian": 788}),
    ],
)
def test_samples_give_their_listed_counts(samples, path, format, images, boxes, ignored, classes):
    datasets = read_all(samples / path)
    found = counts(datasets)
    assert (datasets[0].format, found["images"], found["boxes"]) == (format, images, boxes)
    assert found["ignored"] == ignored and classes.items() <= found["classes"].items()
    if path.startswith("data"):
        assert all(files_key(each) for each in datasets)


def test_cityscapes_polygons_give_their_listed_counts(samples, tmp_path):
    shutil.copytree(samples / "formats/cityscapes", tmp_path / "copy", ignore=shutil.ignore_patterns("*.png"))
    found = counts(read_all(tmp_path))
    assert (found["classes"], found["ignored"]) == ({"car": 43 + 2, "person": 4, "bicycle": 3, "rider": 1}, 2)


def test_both_citypersons_files_hold_the_same_boxes(samples):
    matlab, json = (
        read_dataset(samples / "formats/citypersons" / n) for n in ("anno_val.mat", "val_gt.json.gz")
    )
    assert matlab.table.select(["id", "path"]) == json.table.select(["id", "path"])
    for field in ("image", "xyxy", "visible", "ignore", "visibility"):
        np.testing.assert_allclose(getattr(matlab.objects, field), getattr(json.objects, field), atol=1e-9)


def test_dawns_voc_and_yolo_labels_agree(samples):
    voc, yolo = (read_dataset(samples / "data/dawn", format=format).objects for format in ("voc", "yolo"))
    assert np.array_equal(voc.image, yolo.image) and np.quantile(np.abs(voc.xyxy - yolo.xyxy), 0.99) < 2.01


def test_a_real_seq_file_gives_its_frames(samples):
    video = read_dataset(samples / "formats/caltech_seq")
    assert [len(video.encoded(row)) + 4 for row in range(3)] == [36923, 36803, 37500]
    assert video.image(2).size == (640, 480)


def test_the_wider_pedestrian_rule_keeps_the_listed_boxes(samples):
    dataset = read_dataset(samples / "formats/wider_pedestrian")
    people = dataset.objects.select(~dataset.objects.ignore)
    assert len(dataset) - len(np.unique(people.image)) == 63
    kept, found = without_ignored_areas(
        dataset, Predictions(people.image, people.xyxy, people.label, people.area)
    )
    assert len(kept.objects.label) == len(found.label) == 538
