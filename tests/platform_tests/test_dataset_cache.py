import pytest

import miniatures
from ctaod_core.data.indexing import dataset_key
from ctaod_platform.specs import DatasetSpec
from ctaod_platform.stages.datasets import Datasets
from ctaod_platform.store import Store
from miniatures import put

FRAMES = miniatures.frames(3)


@pytest.fixture
def key(tmp_path):
    def opened(store="store"):
        datasets = Datasets(Store(str(tmp_path / store)), str(tmp_path))
        return dataset_key(datasets.indexed(datasets.selected(DatasetSpec(path="data"), "val")))

    miniatures.yolo(tmp_path / "data", FRAMES)
    return opened


def test_a_reopened_dataset_reads_no_annotation_and_no_image(key, monkeypatch):
    first = key()
    for name in ("read_dataset", "scan_images"):
        monkeypatch.setattr(f"ctaod_platform.stages.datasets.{name}", None)
    assert key() == first


@pytest.mark.parametrize(
    "change",
    [
        lambda root: put(root / "labels/val/frame 1.txt", "0 .5 .5 .1 .1"),
        lambda root: (root / "labels/val/frame 1.txt").unlink(),
        lambda root: put(root / "images/val/new.jpg", FRAMES[0].image),
        lambda root: put(root / "images/val/frame 1.jpg", FRAMES[1].image.resize((96, 64))),
        lambda root: put(root / "data.yaml", "names: [bus, person]"),
        lambda root: put(root / "labels/val/classes.txt", "bus\nperson"),
    ],
)
def test_no_change_goes_unnoticed(key, tmp_path, change):
    before = key()
    change(tmp_path / "data")
    assert before != key() == key("fresh store")
