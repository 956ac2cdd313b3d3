"""Unusual images, the stated limits, and annotations that point elsewhere."""

import gzip
import io
import json
import struct
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import scipy.io
from PIL import ExifTags, Image

import miniatures
from ctaod_core.data.indexing import index_dataset
from ctaod_core.data.reading import read_dataset
from ctaod_core.errors import InputError
from miniatures import put

FRAMES = miniatures.frames(2)
GREY = FRAMES[0].image.convert("L")


def saved(image, kind, orientation=None):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation or 1
    image.save(buffer := io.BytesIO(), kind, quality=98, exif=exif)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        saved(GREY, "JPEG"),
        saved(GREY.convert("CMYK"), "JPEG"),
        saved(GREY.convert("RGBA"), "PNG"),
        saved(GREY.convert("P"), "PNG"),
        *(saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257), kind) for kind in ("PNG", "TIFF")),
        *(saved(GREY.rotate(90, expand=True), kind, 6) for kind in ("JPEG", "PNG", "TIFF", "WEBP")),
        saved(GREY.rotate(180), "JPEG", 3),
    ],
    ids=lambda data: "",
)
def test_every_kind_of_image_gives_the_same_pixels(tmp_path, data):
    miniatures.coco(tmp_path, FRAMES)
    put(tmp_path / "val2017/000000000001.jpg", data)
    image = index_dataset(read_dataset(tmp_path)).image(0)
    assert image.mode == "RGB" and np.abs(np.asarray(image, float) - np.asarray(GREY)[..., None]).mean() < 2


def test_a_photo_annotated_as_it_is_stored_is_not_turned(tmp_path):
    miniatures.coco(tmp_path, FRAMES)
    put(tmp_path / "val2017/000000000001.jpg", saved(GREY, "JPEG", 6))
    image = index_dataset(read_dataset(tmp_path)).image(0)
    assert np.abs(np.asarray(image, float) - np.asarray(GREY)[..., None]).mean() < 2


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    png = bytearray(saved(GREY, "PNG"))
    png[16:24] = struct.pack(">II", 9000, 9000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    put(tmp_path / "huge.png", bytes(png))
    with pytest.raises(InputError, match=r"huge\.png: .*9000x9000 is over the limit"):
        index_dataset(read_dataset(tmp_path))


def test_an_annotation_file_past_the_size_limit_is_not_read(tmp_path):
    with put(tmp_path / "big.json", '{"images": [').open("ab") as file:
        file.truncate(5 * 2**30)  # sparse
    with pytest.raises(InputError, match=r"big\.json: over the limit"):
        read_dataset(tmp_path / "big.json")


def test_annotations_that_expand_too_far_are_refused(tmp_path):
    put(tmp_path / "a.json.gz", gzip.compress(b'{"images": [' + b" " * 2**27))
    scipy.io.savemat(tmp_path / "anno_val.mat", {"anno_val_aligned": np.zeros(2**24)}, do_compression=True)
    for name in ("a.json.gz", "anno_val.mat"):
        with pytest.raises(InputError, match=f"{name}: over the limit"):
            read_dataset(tmp_path / name)


def test_deep_nesting_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"deep\.json"):
        read_dataset(put(tmp_path / "deep.json", '{"images": ' + "[" * 100_000))


def test_an_archive_member_past_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("ctaod_core.data.containers.MAX_IMAGE_BYTES", 2**20)
    miniatures.shift(tmp_path, FRAMES[:1])
    with zipfile.ZipFile(next(tmp_path.rglob("img.zip")), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("0000-4e72/00000000_img_front.jpg", bytes(2**21))
    with pytest.raises(InputError, match=r"img\.zip: 0000-4e72/.*over the limit"):
        index_dataset(read_dataset(tmp_path))


def test_an_hdf5_link_to_another_file_is_not_followed(tmp_path):
    miniatures.shift(tmp_path / "shift", FRAMES[:1], backend="hdf5")
    inside = next(tmp_path.rglob("img.hdf5"))
    inside.rename(tmp_path / "outside.hdf5")
    with h5py.File(inside, "w") as file:
        file["0000-4e72"] = h5py.ExternalLink(tmp_path / "outside.hdf5", "0000-4e72")
    with pytest.raises(InputError, match="it is a link"):
        index_dataset(read_dataset(tmp_path / "shift"))


def test_a_playlist_named_like_a_video_is_not_followed(tmp_path):
    miniatures.video(tmp_path / "other.avi", [FRAMES[0].image])
    with pytest.raises(InputError, match="cannot decode this video"):
        read_dataset(put(tmp_path / "list.mp4", "ffconcat version 1.0\nfile other.avi\n"))


@pytest.mark.parametrize("name", ["../../secret", "..\\..\\secret", "a/../../../secret", "{outside}/secret"])
@pytest.mark.parametrize(
    ("write", "original"),
    [
        (miniatures.coco, "000000000001"),
        (miniatures.acdc, "fog/val/GP01/GP01_frame_000000_rgb_anon"),
        (miniatures.bdd100k, "b1c00000-6f7d68ca"),
        (lambda *given: miniatures.shift(*given, backend="folder"), "00000000_img_front"),
        (miniatures.crowdhuman, "273271,0"),
        (miniatures.wider_pedestrian, "sur00000"),
    ],
)
def test_no_image_name_leads_out_of_the_dataset(tmp_path, write, original, name):
    write(root := tmp_path / "dataset", FRAMES)
    for suffix in ("jpg", "png"):
        put(tmp_path / f"secret.{suffix}", FRAMES[0].image)
    name = name.format(outside=tmp_path)
    for path in root.rglob("*"):
        if path.suffix in (".json", ".odgt", ".txt"):
            escaped = name if path.suffix == ".txt" else json.dumps(name)[1:-1]
            path.write_text(path.read_text().replace(original, escaped))
    if ".." in name:
        with pytest.raises(InputError, match="outside the image folder"):
            read_dataset(root)
    else:
        (path,) = [each for each in read_dataset(root).table["path"].to_pylist() if "secret" in each]
        assert path.startswith(f"{root}/")
