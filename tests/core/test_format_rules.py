"""Each format's own rules: what is ignored, what is visible, and where splits and images come from."""

import numpy as np
import pytest
from PIL import Image

import miniatures
from ctaod_core.data.indexing import index_dataset
from ctaod_core.data.reading import read_all, read_dataset
from ctaod_core.errors import InputError
from miniatures import Frame, put

FRAMES = miniatures.frames(4)


def test_caltech_visibility_follows_the_toolbox(tmp_path):
    rows = [
        "person 10 10 20 50 0 10 10 5 5 0 0",  # not occluded, so the visible box means nothing
        "person 10 10 20 50 1 0 0 0 0 0 0",
        "person 10 10 20 50 1 10 10 20 50 0 0",
        "person 10.5 10 20 50 1 10.5 10 20 20 0 0",
        "person 10 10 20 50 0 0 0 0 0 1 0",
        "ignore 10 10 20 50 0 0 0 0 0 0 0",
    ]
    put(tmp_path / "set06_V000_I00029.txt", "\n".join(["% bbGt version=3", *rows]))
    put(tmp_path / "set00_V000_I00002.txt", "% bbGt version=3")
    objects = read_dataset(tmp_path).objects
    assert objects.visibility[:4].tolist() == [1, 1, 0, 0.4]
    assert objects.ignore.tolist() == [False] * 4 + [True] * 2
    assert ids(tmp_path, "train") == ids(tmp_path, "Training") == ["set00_V000_I00002"]


def test_ecp_tags_give_bands_and_ignore_flags(tmp_path):
    def child(identity, *tags):
        return {"identity": identity, "x0": 1, "y0": 2, "x1": 11, "y1": 52, "tags": tags}

    children = [
        child("pedestrian", "occluded>10", "truncated>40"),
        child("pedestrian", "occluded>80"),
        child("pedestrian", "sitting-lying"),
        child("person-group-far-away"),
        child("person-group-far-away", "depiction"),
    ]
    put(tmp_path / "roma_00001.json", {"identity": "frame", "children": children})
    objects = read_dataset(tmp_path).objects
    assert objects.visibility.tolist() == pytest.approx([0.75, 0.1, 1, 1])
    assert objects.truncation.tolist() == [0.6, 0, 0, 0]
    assert (objects.ignore.tolist(), objects.crowd.tolist()) == ([0, 0, 1, 1], [0, 0, 0, 1])


def test_ecp_day_and_night_are_chosen_by_the_split(tmp_path):
    tmp_path /= "day and night"
    miniatures.ecp(tmp_path, FRAMES[:1])
    (tmp_path / "day").rename(tmp_path / "night")
    miniatures.ecp(tmp_path, FRAMES)
    assert [len(read_dataset(tmp_path, split=f"{time} val")) for time in ("day", "night")] == [4, 1]
    with pytest.raises(InputError, match="several of its annotations match"):
        read_dataset(tmp_path)


def test_kitti_crops_move_each_images_boxes_by_its_own_offset(tmp_path):
    sizes, box = [(1242, 375), (1224, 370)], (100, 50, 160, 90)
    originals = [miniatures.on_canvas(Image.new("RGB", (60, 40), "white"), size, box[:2]) for size in sizes]
    miniatures.kitti(tmp_path, [Frame(image, [("car", *box), ("car", 0, 0, 3, 3)]) for image in originals])
    for number, image in enumerate(originals):
        left, top = image.width // 2 - 608, image.height // 2 - 176
        put(tmp_path / f"fog/{number:06d}.png", image.crop((left, top, left + 1216, top + 352)))
    fog = index_dataset(read_dataset(tmp_path, images=tmp_path / "fog"))
    assert fog.objects.xyxy.tolist() == [list(fog.image(row).getbbox()) for row in range(2)]
    (tmp_path / "training/image_2/000001.png").unlink()
    with pytest.raises(InputError, match=r"000001\.png: a 1216x352 crop"):
        read_dataset(tmp_path, images=tmp_path / "fog")


def test_split_lists_select_and_are_checked(tmp_path):
    miniatures.kitti(tmp_path, FRAMES)
    put(tmp_path / "splits/train.txt", "000003.png\n000000.png\n")
    put(tmp_path / "splits/test.txt", "000001.png\n")
    assert read_dataset(tmp_path, split="train").table["id"].to_pylist() == ["000000", "000003"]
    assert read_dataset(tmp_path, split="val").table["id"].to_pylist() == ["000001"]
    assert [len(each) for each in read_all(tmp_path)] == [4]
    put(tmp_path / "splits/test.txt", "000001.png\n000009.png\n")
    with pytest.raises(InputError, match=r"test\.txt: line 2: '000009' has no annotation"):
        read_dataset(tmp_path)


def test_frames_are_selected_by_their_attributes(tmp_path):
    videos = [{"weather_coarse": "foggy"}, {"weather_coarse": "clear"}]
    miniatures.shift(tmp_path, FRAMES, videos=videos)
    clear = read_dataset(tmp_path).where({"Weather_coarse": ["CLEAR"]})
    assert [name[:4] for name in clear.table["id"].to_pylist()] == ["0001"] * 2
    with pytest.raises(InputError, match="did you mean 'foggy'"):
        read_dataset(tmp_path).where({"weather_coarse": ["fogy"]})


def test_cityscapes_masks_that_lost_their_ids_are_refused(tmp_path):
    miniatures.cityscapes(tmp_path, FRAMES)
    put(mask := next(tmp_path.rglob("*instanceIds.png")), FRAMES[0].image)
    with pytest.raises(InputError, match=f"{mask.name}: not a 16-bit"):
        read_dataset(tmp_path)


def test_yolo_polygons_scores_and_pixels(tmp_path):
    put(tmp_path / "a.png", Image.new("RGB", (200, 100)))
    put(tmp_path / "classes.txt", "cat\nhot dog\n")
    put(tmp_path / "a.txt", "1 .5 .5 .2 .4 0.93\n0 .1 .1 .3 .2 .2 .6\n")
    dataset = read_dataset(tmp_path)
    assert [dataset.classes[label] for label in dataset.objects.label] == ["hot dog", "cat"]
    np.testing.assert_allclose(dataset.objects.xyxy, [[80, 30, 120, 70], [20, 10, 60, 60]])
    put(tmp_path / "a.txt", "1 100 50 40 40\n")
    with pytest.raises(InputError, match=r"a\.txt: line 1: .*shares"):
        read_dataset(tmp_path)


def test_an_image_folder_is_a_stream_in_natural_order(tmp_path):
    for name in ("frame10.png", "frame2.JPG", "frame1.jpeg"):
        put(tmp_path / name, FRAMES[0].image)
    dataset = read_dataset(tmp_path)
    assert dataset.table["id"].to_pylist() == ["frame1.jpeg", "frame2.JPG", "frame10.png"]
    assert not dataset.labelled


@pytest.mark.parametrize("name", ["drive.mp4", "drive.AVI", "drive.mkv"])
def test_a_video_gives_its_frames_in_any_order(tmp_path, name):
    dataset = index_dataset(read_dataset(miniatures.video(tmp_path / name, [each.image for each in FRAMES])))
    assert len(dataset) == 4 and dataset.size(0) == FRAMES[0].image.size[::-1]
    for row in (0, 1, 3, 2, 0):
        assert np.abs(np.asarray(dataset.image(row), float) - np.asarray(FRAMES[row].image)).mean() < 6


@pytest.mark.parametrize("name", ["drive.mp4", "drive.avi", "drive.mkv", "drive.seq"])
def test_a_video_that_is_cut_short_is_refused(tmp_path, name):
    write = miniatures.seq if name.endswith(".seq") else miniatures.video
    write(path := tmp_path / name, [each.image for each in FRAMES] * 5)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name}: .*cut short"):
        read_dataset(path)


def ids(path, split):
    return read_dataset(path, split=split).table["id"].to_pylist()


def test_a_validation_list_is_preferred_to_the_test_list(tmp_path):
    miniatures.voc(tmp_path, FRAMES, "default")
    for number, name in enumerate(("Training", "Validation", "Test")):
        put(tmp_path / f"VOC2012/ImageSets/Main/{name}.txt", f"{number:06d}")
    assert [ids(tmp_path, split) for split in ("train", "val", "test")] == [
        ["000000"],
        ["000001"],
        ["000002"],
    ]


def test_kitti_lists_above_the_object_folder(tmp_path):
    miniatures.kitti(tmp_path / "object", FRAMES)
    put(tmp_path / "ImageSets/val.txt", "000001")
    assert ids(tmp_path, "val") == ["000001"]


def test_darknets_lists_split_one_folder_of_yolo_labels(tmp_path):
    for name in ("a", "b", "test.1"):
        put(tmp_path / f"obj/{name}.jpg", FRAMES[0].image)
    for name in ("a", "test.1"):
        put(tmp_path / f"obj/{name}.txt", "0 .5 .5 .2 .2")
    put(tmp_path / "train.txt", "data/obj/a.jpg")
    put(tmp_path / "valid.txt", "data/obj/b.jpg\ndata/obj/test.1.jpg")
    assert (ids(tmp_path, "train"), ids(tmp_path, "val")) == (["a"], ["b", "test.1"])
    assert read_dataset(tmp_path).objects.image.tolist() == [1]


@pytest.mark.parametrize("names", ["classes.txt", "labels/_darknet.labels"])
def test_yolo_exports_with_notes_and_many_empty_files(tmp_path, names):
    put(tmp_path / "notes.json", {"categories": [{"id": 0, "name": "cat"}], "info": {"year": 2024}})
    put(tmp_path / names, "cat")
    for number in range(60):
        put(tmp_path / f"labels/background{number}.txt", "")
    put(tmp_path / "labels/cat.txt", "0.000000e+00 5.0e-01 5.0e-01 2.0e-01 2.0e-01")
    dataset = read_dataset(tmp_path)
    assert (dataset.format, dataset.classes, len(dataset)) == ("yolo", ("cat",), 61)


@pytest.mark.parametrize("name", ["det_20/det_val_coco.json", "bdd100k_labels_images_det_coco_val.json"])
def test_a_coco_conversion_may_lie_among_bdd100ks_labels(tmp_path, name):
    miniatures.bdd100k(root := tmp_path / "bdd", FRAMES, release="det_20" if "/" in name else "2018")
    miniatures.coco(tmp_path / "coco", FRAMES)
    converted = next(tmp_path.rglob("instances_*")).rename(root / "labels" / name)
    assert (read_dataset(root).format, read_dataset(converted).format) == ("bdd100k", "coco")


@pytest.mark.parametrize("split", ["validation", "trainval"])
def test_cocos_images_come_from_the_folder_of_their_own_split(tmp_path, split):
    for each in ("train", split):
        miniatures.coco(tmp_path, FRAMES, each)
    assert f"/{split}2017/" in read_dataset(tmp_path, split=split).value("path", 0)


def test_a_disks_own_folders_are_passed_over(tmp_path):
    miniatures.kitti(tmp_path, FRAMES)
    miniatures.kitti(tmp_path / "lost+found", FRAMES)  # which only root may list
    assert len(read_dataset(tmp_path)) == len(FRAMES)


def test_yolo_keypoints_are_not_a_polygon(tmp_path):
    put(tmp_path / "a.png", Image.new("RGB", (200, 100)))
    put(tmp_path / "data.yaml", "names: [tiger]\nkpt_shape: [2, 2]")
    put(tmp_path / "a.txt", "0 .5 .5 .2 .4 .45 .4 .55 .6")
    np.testing.assert_allclose(read_dataset(tmp_path).objects.xyxy, [[80, 30, 120, 70]])
