import io

import imagecorruptions
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ctaod_core.data.batching import prefetch
from ctaod_core.data.corruptions import CORRUPTIONS, corrupt
from ctaod_core.data.images import checked_size, decode, resized_size
from ctaod_core.data.protocols import NAMED_STREAMS
from ctaod_core.data.streams import Segment, corrupted_segment, read_batches
from ctaod_core.errors import InputError
from support import scenes


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def pixels(data):
    return np.asarray(decode(data, "image"))


def test_the_stream_is_in_the_papers_order_with_clean_last():
    assert NAMED_STREAMS["coco-c"]["domains"] == [*imagecorruptions.get_corruption_names("common"), "clean"]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corruption_depends_on_its_own_seed_alone(corruption):
    image = scenes(1).image(0)
    first = corrupt(image, "7", corruption, 5, 0)
    np.random.seed(123)
    assert corrupt(image, "7", corruption, 5, 0) == first
    assert np.random.random() == np.random.RandomState(123).random_sample()
    assert pixels(first).shape == np.shape(image)
    assert not np.array_equal(pixels(first), image)


@pytest.mark.parametrize("corruption", ["gaussian_noise", "impulse_noise", "glass_blur"])
def test_each_image_and_seed_gets_other_noise(corruption):
    image = scenes(1).image(0)
    assert len({corrupt(image, name, corruption, 5, seed) for name in "12" for seed in (0, 1)}) == 4


def test_corruption_comes_before_resizing_and_loses_nothing():
    dataset = scenes(1)
    full = imagecorruptions.corrupt(pixels(dataset.encoded(0)), 5, "pixelate")
    (batch,) = read_batches(corrupted_segment(dataset, "pixelate"), 1, 64)
    expected = Image.fromarray(full).resize((96, 64), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(batch.images.pixels[0].permute(1, 2, 0), expected)


def test_batches_keep_the_order_and_record_each_size():
    sizes = [(100, 50), (50, 100), (64, 64), (300, 40), (80, 60)]
    images = [encoded(Image.new("RGB", size, (10 * (n + 1), 0, 0))) for n, size in enumerate(sizes)]
    batches = list(read_batches(Segment("mixed", scenes(5), lambda: images), 2, 60))
    assert [batch.rows for batch in batches] == [[0, 1], [2, 3], [4]]
    assert [int(red) for batch in batches for red in batch.images.pixels[:, 0, 0, 0]] == [10, 20, 30, 40, 50]
    assert batches[0].images.sizes.tolist() == [[50, 100], [100, 50]]
    assert batches[0].images.pixels.shape == (2, 3, 128, 128)
    assert not batches[0].images.pixels[0, :, 50:].any()


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(32, 1000))
def test_one_side_meets_its_limit_and_neither_passes_it(height, width, short_side):
    short, long = sorted(resized_size(height, width, short_side))
    assert short <= short_side and long <= short_side * 5 // 3
    assert short == short_side or long == short_side * 5 // 3


@pytest.mark.parametrize(
    ("mode", "value", "format"),
    [("L", 128, "PNG"), ("I;16", 128 << 8, "PNG"), ("CMYK", (0, 0, 0, 127), "TIFF")],
)
def test_other_colour_modes_decode_to_the_same_grey(mode, value, format):
    assert (pixels(encoded(Image.new(mode, (8, 8), value), format)) == 128).all()


def test_a_rotated_photo_is_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = encoded(Image.new("RGB", (80, 40)), "JPEG", exif=exif)
    assert checked_size(photo, "photo")[:2] == pixels(photo).shape[:2] == (80, 40)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_truncated_image_is_found_when_it_is_checked(format):
    whole = encoded(decode(scenes(1).encoded(0), "scene"), format)
    with pytest.raises(InputError, match=r"cut\.img: cannot decode"):
        checked_size(whole[: len(whole) // 2], "cut.img")


def test_prefetching_runs_a_bounded_way_ahead():
    started = []
    results = prefetch(lambda item: started.append(item) or item, range(10_000))
    assert [next(results) for _ in range(3)] == [0, 1, 2]
    results.close()
    assert 3 < len(started) < 15


def test_scenes_repeat_and_conditions_change_only_the_picture():
    clear, foggy, night = scenes(30), scenes(30, weather="fog"), scenes(30, time_of_day="night")
    assert clear.encoded(4) == scenes(5).encoded(4) != scenes(5, split="train").encoded(4)
    np.testing.assert_array_equal(clear.objects.xyxy, foggy.objects.xyxy)
    assert pixels(foggy.encoded(0))[:40].std() < pixels(clear.encoded(0))[:40].std() / 2  # the far houses
    assert pixels(night.encoded(0)).mean() < pixels(clear.encoded(0)).mean() / 2


def test_drifting_scenes_go_from_a_clear_day_into_their_conditions_and_back():
    clear, night, drifting = (
        scenes(9),
        *(scenes(9, time_of_day="night", drift=drift) for drift in (False, True)),
    )
    assert [drifting.encoded(row) for row in (0, 4, 8)] == [
        clear.encoded(0),
        night.encoded(4),
        clear.encoded(8),
    ]
    light = [pixels(drifting.encoded(row)).mean() / pixels(clear.encoded(row)).mean() for row in range(9)]
    assert (np.diff(light[:5]) < 0).all() and (np.diff(light[4:]) > 0).all()


def test_scenes_have_both_classes_and_occlusion():
    objects = scenes(30).objects
    assert set(objects.label) == {0, 1}
    assert (objects.visible[:, :2] >= objects.xyxy[:, :2]).all() and (
        objects.visible[:, 2:] <= objects.xyxy[:, 2:]
    ).all()
    assert 0.1 < (objects.visible != objects.xyxy).any(1).mean() < 0.9
    assert objects.ignore.any()
