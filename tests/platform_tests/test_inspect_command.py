import json

import numpy as np
from PIL import Image

import miniatures
from ctaod_platform.cli import main
from miniatures import Frame, put

BLACK = Image.new("RGB", (480, 240))


def test_objects_and_overlaps_per_image(command, tmp_path):
    # IoU with the first: 9/11, then exactly 1/2, which is no overlap. The second and third have 5/10.
    boxes = [("car", 0, 0, 10, 10), ("person", 1, 0, 11, 10), ("car", 1, 0, 6, 10)]
    miniatures.coco(tmp_path, [Frame(BLACK, boxes), Frame(BLACK, [])])
    miniatures.coco(tmp_path, [Frame(BLACK, boxes[:1])], "train")
    found = command("inspect", tmp_path, "--split", "val")
    assert (found["format"], found["classes"], found["problems"]) == ("coco", {"car": 2, "person": 1}, [])
    assert (found["objects_per_image"], found["overlaps_per_image"]) == (1.5, 0.5)
    assert [split["images"] for split in command("inspect", tmp_path)["splits"]] == [1, 2]


def test_problems_are_listed_and_do_not_stop_the_counts(command, tmp_path):
    odd = [("car", 5, 5, 5, 9), ("car", 500, 0, 510, 9), ("car", 1, 1, 9, 9), ("car", 1, 1, 9, 9)]
    miniatures.coco(tmp_path, [Frame(BLACK, odd), *[Frame(BLACK, [])] * 3])
    images = sorted(tmp_path.glob("val2017/*"))
    images[1].unlink()
    images[2].write_bytes(images[2].read_bytes()[:700])
    put(images[3], BLACK.resize((48, 24)))
    found = command("inspect", tmp_path)
    expected = ["missing", "cannot decode", "the image is 48x24", "no area", "outside their image", "repeat"]
    assert all(words in problem for words, problem in zip(expected, found["problems"], strict=True))
    assert (found["images"], found["boxes"]) == (4, 4)


def test_the_sheet_draws_a_box_where_it_is(command, refusal, tmp_path):
    miniatures.kitti(tmp_path / "kitti", [Frame(BLACK, [("car", 100, 50, 300, 200)])])
    command("inspect", tmp_path / "kitti", "--sheet", tmp_path / "sheet.png")
    tile = np.asarray(Image.open(tmp_path / "sheet.png"))[6:246, 6:486].any(2)
    assert np.flatnonzero(tile[120]).tolist() == [100, 101, 299, 300]
    assert np.flatnonzero(tile[:, 250]).tolist() == [50, 51, 199, 200]
    own = tmp_path / "kitti/training/image_2/000000.png"
    assert "one of the dataset's images" in refusal("inspect", tmp_path / "kitti", "--sheet", own)


def test_names_from_a_file_stay_text(tmp_path, capfd):
    name = "a|b\x1b[31m<i>"
    box = {"x1": 0, "y1": 0, "x2": 5, "y2": 5}
    frames = [
        {"name": f"{name}.jpg", "attributes": {name: name}, "labels": [{"category": name, "box2d": box}]}
    ]
    assert main(["inspect", str(put(tmp_path / "labels.json", json.dumps(frames)))]) == 0
    out = capfd.readouterr().out
    assert "\x1b" not in out and r"a\|b \[31m\<i>" in out


def test_an_unknown_folder_names_the_formats(refusal, tmp_path):
    put(tmp_path / "notes.md", "nothing")
    assert "name one of: acdc" in refusal("inspect", tmp_path)
    assert "did you mean 'kitti'" in refusal("inspect", tmp_path, "--format", "kiti")
