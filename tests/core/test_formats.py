import json

import numpy as np
import pytest
from pycocotools.coco import COCO

from ctaod_core.data.class_maps import relabel
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import dataset_key, files_key, index_dataset
from ctaod_core.data.reading import read_dataset
from ctaod_core.errors import InputError
from support import scenes, write_coco

KITTI_ROW = "{} 0.00 0 -1.57 10.5 20 30 60.5 1 1 1 1 1 1 1"


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "my données", scenes(12))


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_coco_agrees_with_pycocotools(samples):
    path = samples / "data/coco/annotations/instances_val2017.json"
    dataset, reference = read_dataset(path), COCO(str(path))
    assert dataset.table["id"].to_pylist() == [str(each) for each in sorted(reference.imgs)]
    for row, image_id in enumerate(sorted(reference.imgs)):
        ours, theirs = dataset.objects_of(row), reference.imgToAnns[image_id]
        assert [dataset.classes[label] for label in ours.label] == [
            reference.cats[a["category_id"]]["name"] for a in theirs
        ]
        xywh = np.hstack([ours.xyxy[:, :2], ours.xyxy[:, 2:] - ours.xyxy[:, :2]])
        np.testing.assert_allclose(xywh, np.reshape([a["bbox"] for a in theirs], (-1, 4)), atol=1e-9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_resaved_coco_file_is_the_same_dataset(coco, encoding):
    expected = dataset_key(index_dataset(read_dataset(coco)))
    document = json.loads(coco.read_text())
    document["images"].reverse()
    for annotation in document["annotations"]:
        annotation.update(image_id=str(annotation["image_id"]), iscrowd=bool(annotation["iscrowd"]))
        del annotation["area"]
    coco.write_text(json.dumps(document, indent=2), encoding, newline="\r\n")
    (coco.parent / "._instances_val2017.json").write_bytes(b"\0{")
    assert dataset_key(index_dataset(read_dataset(coco.parents[1]))) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["annotations"][3].update(bbox=[1, 2, float("nan"), 4]), r"annotations\[3\].*not finite"),
        (lambda d: d["annotations"][1].update(image_id=999), r"annotations\[1\].*999"),
        (lambda d: d["annotations"][2].pop("bbox"), r"annotations\[2\]: it lacks 'bbox'"),
        (lambda d: d["images"][0].update(file_name="../../secret.png"), "outside the image folder"),
        (lambda d: d["images"].append(d["images"][0]), "two images have the id"),
        (lambda d: d.update(images=[], annotations=[]), "empty"),
    ],
)
def test_a_bad_record_is_named_with_its_file(coco, change, message):
    edit(coco, change)
    with pytest.raises(InputError, match=f"instances_val2017.json.*{message}"):
        read_dataset(coco)


def test_a_source_is_never_silently_the_validation_split(coco):
    with pytest.raises(InputError, match="none of its annotations match the split 'train'"):
        read_dataset(coco.parents[1], split="train")


def test_images_that_were_resized_after_annotation_are_refused(coco):
    edit(coco, lambda document: document["images"][5].update(width=384))
    with pytest.raises(InputError, match=r"5\.png: the image is 192x128.*384x128"):
        index_dataset(read_dataset(coco))


def test_the_key_follows_content_and_not_location(coco, tmp_path):
    key = dataset_key(index_dataset(read_dataset(coco)))
    elsewhere = write_coco(tmp_path / "elsewhere", scenes(12))
    assert dataset_key(index_dataset(read_dataset(elsewhere))) == key
    before = files_key(read_dataset(elsewhere))
    (tmp_path / "elsewhere/val2017/3.png").write_bytes(scenes(1, seed=9).encoded(0))
    assert files_key(read_dataset(elsewhere)) != before
    assert dataset_key(index_dataset(read_dataset(elsewhere))) != key
    edit(coco, lambda document: document["annotations"].pop())
    assert dataset_key(index_dataset(read_dataset(coco))) != key


def test_kitti_rows_as_typed_on_windows(tmp_path):
    (labels := tmp_path / "training/label_2").mkdir(parents=True)
    text = "\r\n".join([KITTI_ROW.format("car"), "", KITTI_ROW.format("DontCare").replace(" ", "\t"), ""])
    (labels / "000001.TXT").write_bytes(text.encode("utf-8-sig"))
    dataset = read_dataset(tmp_path)
    assert dataset.objects.label.tolist() == [dataset.classes.index(name) for name in ("Car", "DontCare")]
    assert dataset.objects.xyxy[0].tolist() == [10.5, 20, 30, 60.5]
    (labels / "000002.txt").write_text("Car 1 2 3")
    with pytest.raises(InputError, match=r"000002\.txt: line 1: .*15 columns"):
        read_dataset(tmp_path)


def test_voc_boxes_are_one_based_and_entities_are_refused(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>0</ymin><xmax>10</xmax><ymax>20</ymax></bndbox>"
    xml = (
        f"<annotation><object><part><name>hand</name>{box}</part><name>dog</name>{box}</object></annotation>"
    )
    (tmp_path / "a.xml").write_text(xml)
    dataset = read_dataset(tmp_path)
    assert dataset.classes[dataset.objects.label.item()] == "dog"
    assert dataset.objects.xyxy.tolist() == [[0, 0, 10, 20]]
    (tmp_path / "a.xml").write_text('<!DOCTYPE a [<!ENTITY e "dog">]>' + xml.replace("dog", "&e;"))
    with pytest.raises(InputError, match=r"a\.xml: a DOCTYPE"):
        read_dataset(tmp_path)


def test_classes_are_joined_by_name_and_the_rest_reported():
    dataset = scenes(10)
    joined, unmatched = relabel(dataset, ["N/A", "Pedestrian", "bus"])
    assert unmatched == ["car"]
    assert joined.objects.label.tolist() == [1] * (dataset.objects.label == 1).sum()
    np.testing.assert_array_equal(joined.objects.xyxy, dataset.objects.xyxy[dataset.objects.label == 1])

    mapped, unmatched = relabel(dataset, ["vehicle"], {"car": "vehicle", "person": "ignore"})
    assert not unmatched
    assert mapped.objects.ignore[dataset.objects.label == 1].all()
    with pytest.raises(InputError, match="none of its classes"):
        relabel(dataset, ["cat"])
    with pytest.raises(InputError, match="did you mean 'person'"):
        relabel(dataset, ["car"], {"persn": "car"})


def test_a_dataset_survives_its_table():
    dataset = scenes(3)
    again = Dataset.from_table(dataset.to_table())
    assert (again.name, again.synthetic, dataset_key(again)) == (dataset.name, True, dataset_key(dataset))
