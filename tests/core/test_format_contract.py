"""What every reader must do, on a miniature dataset in its native layout."""

import gzip
import random
from functools import partial

import numpy as np
import pytest

import miniatures
from ctaod_core.data.class_maps import relabel
from ctaod_core.data.formats import FORMATS
from ctaod_core.data.indexing import index_dataset
from ctaod_core.data.reading import read_dataset
from ctaod_core.errors import InputError
from support import CLASSES

FRAMES = miniatures.frames(4, pedestrians=3)
FRAMES[2] = FRAMES[2]._replace(boxes=[])
LAYOUTS = {
    **{name: getattr(miniatures, name) for name in ("coco", "acdc", "kitti", "cityscapes", "voc", "sim10k")},
    **{
        name: getattr(miniatures, name)
        for name in ("yolo", "citypersons", "ecp", "crowdhuman", "widerperson")
    },
    "wider-pedestrian": miniatures.wider_pedestrian,
    **{f"bdd100k {each}": partial(miniatures.bdd100k, release=each) for each in ("det_20", "2018", "first")},
    **{f"shift {each}": partial(miniatures.shift, backend=each) for each in ("zip", "hdf5", "folder")},
    **{f"caltech {each}": partial(miniatures.caltech, annotations=each) for each in ("vbb", "text")},
}
PEOPLE_ONLY = {"citypersons", "ecp", "crowdhuman", "widerperson", "wider-pedestrian", "caltech"}
TEXT = {".json", ".txt", ".xml", ".odgt", ".yaml"}


def files(root, suffixes):
    return [path for path in sorted(root.rglob("*")) if path.suffix in suffixes]


def as_it_is(root):
    pass


def saved_on_windows(root):
    for path in files(root, TEXT):
        path.write_text(path.read_text().replace("\n", "\n\n") + " \n", "utf-8-sig", newline="\r\n")


def upper_case_extensions(root):
    for path in files(root, {*TEXT, ".jpg", ".png", ".vbb", ".seq", ".zip", ".hdf5"}):
        path.rename(path.with_suffix(path.suffix.upper()))


def jpeg_extensions(root):
    for path in files(root, {".jpg", ".png"}):
        if "gtFine" not in path.name:
            path.rename(path.with_suffix(".jpeg"))


def copied_by_a_mac(root):
    for path in list(root.rglob("*")):
        for name in (".DS_Store", f"._{path.name}"):
            (path.parent / name).write_bytes(b"\0\5\26\7")


def gzipped(root):
    for path in files(root, TEXT):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()


def test_every_labelled_format_has_a_miniature():
    assert {layout.split()[0] for layout in LAYOUTS} == set(FORMATS.names()) - {"images", "video"}


@pytest.mark.parametrize(
    "change",
    [as_it_is, saved_on_windows, upper_case_extensions, jpeg_extensions, copied_by_a_mac, gzipped],
    ids=lambda change: change.__name__,
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_root_gives_back_what_was_written(layout, change, tmp_path):
    LAYOUTS[layout](root := tmp_path / "mes données", FRAMES)
    change(root)
    dataset = read_dataset(root)
    assert dataset.format == layout.split()[0]
    dataset, unmatched = relabel(index_dataset(dataset), CLASSES)
    assert len(dataset) == len(FRAMES) and not unmatched and not dataset.objects.ignore.any()
    for row, frame in enumerate(FRAMES):
        own = dataset.objects_of(row)
        found = [(CLASSES[label], *box) for label, box in zip(own.label, own.xyxy.round(6), strict=True)]
        expected = [box for box in frame.boxes if box[0] == "person" or dataset.format not in PEOPLE_ONLY]
        assert sorted(found) == sorted(expected)
        pixels = np.asarray(dataset.image(row).crop((0, 0, *frame.image.size)), float)
        assert np.abs(pixels - np.asarray(frame.image)).mean() < 5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_damage_gives_a_message_with_a_path_and_never_a_crash(layout, tmp_path):
    LAYOUTS[layout](tmp_path, FRAMES)
    chance, refused = random.Random(0), 0
    annotations = [*files(tmp_path, {*TEXT, ".vbb"}), *tmp_path.rglob("*instanceIds.png")]
    for _ in range(40):
        path = chance.choice([path for path in annotations if path.stat().st_size])
        whole = path.read_bytes()
        at = chance.randrange(len(whole))
        insertion = chance.choice([b"NaN", b"-", b"null", b"[]", b"\xff", b"1e999", b'"'])
        path.write_bytes(chance.choice([whole[:at], whole[:at] + insertion + whole[at + 1 :]]))
        try:
            assert np.isfinite(read_dataset(tmp_path).objects.xyxy).all()
        except InputError as error:
            assert str(tmp_path) in str(error)
            refused += 1
        path.write_bytes(whole)
    assert refused
