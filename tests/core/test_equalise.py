"""Our own method, part by part and as a whole."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from ctaod_core.adaptation.appearance import AppearanceSettings, collect_appearance
from ctaod_core.adaptation.channels import Channels
from ctaod_core.adaptation.domain_watch import DomainWatch
from ctaod_core.adaptation.guard import Guard, certainty
from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods.equalise import Equalise, EqualiseSettings
from ctaod_core.adaptation.spectra import APPEARANCE, BANDS, CHROMA, COLOUR, LUMA, filtered, spectra_of
from ctaod_core.data.batching import pad_images
from ctaod_core.data.records import Detections
from ctaod_core.data.streams import Segment, corrupted_segment
from ctaod_core.detectors.precision import frozen_copy
from support import FP32, labelled_batch, method_for, scenes

FREQUENCIES = 0.5 * 2 ** ((np.arange(BANDS) - BANDS + 1) / 2)


def batch(*arrays):
    return pad_images([Image.fromarray(each.round().clip(0, 255).astype(np.uint8)) for each in arrays])


def noise(height, width, spread=20, seed=0):
    return np.random.default_rng(seed).normal(128, spread, (height, width, 3))


def appearance(array):
    return spectra_of(batch(array))[0].appearance.numpy()


def test_white_noise_has_its_variance_in_every_band():
    found = appearance(noise(600, 900))
    assert np.exp(found[: COLOUR.start]) == pytest.approx(400, rel=0.2)


def test_a_blur_lowers_each_band_by_its_transfer_function():
    sharp = noise(512, 512, 40)
    change = appearance(ndimage.gaussian_filter(sharp, (1, 1, 0))) - appearance(sharp)
    expected = -1.2 * (2 * math.pi * FREQUENCIES) ** 2  # white noise has more power at the top of a band
    assert change[LUMA][:9] == pytest.approx(expected[:9], rel=0.15, abs=0.02)
    assert change[CHROMA][:9] == pytest.approx(expected[:9], rel=0.15, abs=0.02)


@given(st.integers(1, 90), st.integers(1, 90))
def test_no_change_gives_the_same_pixels_whatever_the_size_and_batch(height, width):
    images = batch(own := noise(height, width, 60), noise(70, 50))
    spectra = spectra_of(images)
    assert torch.equal(filtered(images, spectra, torch.zeros(2, APPEARANCE)).pixels, images.pixels)
    assert np.isfinite(appearance(own)).all() and np.array_equal(spectra[0].appearance, appearance(own))


def test_the_filter_makes_the_change_that_it_is_given():
    images = batch(noise(400, 500))
    change = torch.cat(
        [torch.linspace(1, -1.5, BANDS), torch.linspace(-1, 0.5, BANDS), torch.tensor([0.5, -0.3, 0.2])]
    )
    (before,), (after,) = spectra_of(images), spectra_of(filtered(images, spectra_of(images), change[None]))
    torch.testing.assert_close(after.appearance - before.appearance, change, rtol=0, atol=0.15)


@torch.no_grad()
def test_a_channel_is_measured_without_padding_and_moved_as_the_equation_says(trained):
    frozen, (images, _) = frozen_copy(trained, FP32), labelled_batch(scenes(2), [0, 1])
    images.sizes[1, 1] = 100
    channels, seen = Channels(frozen.backbone, 0.1, FP32.device), []
    last = [each for each in frozen.backbone.modules() if type(each).__name__ == "_Tap"]
    last[0].register_forward_hook(lambda _, given, output: seen.append((given[0].clone(), output.clone())))
    own, source = (torch.tensor(each)[:, None].repeat(1, channels.count) for each in ([1.0, 5], [3.0, 73]))
    channels.correct(own, source, torch.tensor(0), torch.tensor(0.25))
    moments, ((before, after),) = channels.measured(frozen.run_backbone, images)[1], seen
    inside = before[1, :, :, :4].flatten(1)  # of stride 32
    torch.testing.assert_close(moments[1], torch.stack([inside.mean(1), inside.square().mean(1)]))
    torch.testing.assert_close(after, (before - 1) * (8 / 2) ** 0.25 + 1.5)


@pytest.fixture(scope="module")
def draw():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(APPEARANCE, APPEARANCE)) / np.arange(1, APPEARANCE + 1)[:, None]
    return lambda count: random.normal(size=(count, APPEARANCE)) @ mixing


def watched(source, images):
    watch, known, domains = DomainWatch(source, EqualiseSettings().change_threshold), source[:0], []
    for image in images:
        domains.append(watch.after(known, image[None]))
        known = domains[-1].images
    return domains


def test_changes_are_found_at_once_and_outliers_are_not_taken_for_them(draw):
    images = draw(600)
    images[200:400] += 4
    images[[50, 51, 120, 300]] -= 30
    domains = watched(draw(300), images)
    assert [number for number, domain in enumerate(domains) if domain.is_new] == [202, 402]
    shifted = [number for number, domain in enumerate(domains) if domain.shift > EqualiseSettings().min_shift]
    assert shifted == [*range(202, 402)]


def test_the_end_of_a_mild_shift_is_found(draw):
    source, delays = draw(300), []
    for direction in draw(10):
        images = draw(200)
        images[:100] += 0.8 * direction
        domains = watched(source, images)
        shifted = [domain.shift > EqualiseSettings().min_shift for domain in domains]
        assert not any(domain.is_new for domain in domains[:100])
        delays += [sum(shifted[100:])] if shifted[99] else []
    assert len(delays) >= 8 and np.mean(delays) < 12


def test_a_fixed_camera_counts_as_one_image(draw):
    last = watched(draw(300), draw(1) + 0.01 * draw(200))[-1]
    assert last.independent_images < 1.1 and last.shift < 0


def test_a_camera_that_pans_over_one_scene_is_no_new_domain(draw):
    source, adapting = draw(300), []
    for scene in draw(20):
        views = scene + 0.5 * draw(8)
        places = np.abs(np.arange(100) / 3 % 14 - 7)
        frames = np.stack([np.interp(places, range(8), band) for band in views.T], 1)
        adapting.append(watched(source, frames)[-1].shift > EqualiseSettings().min_shift)
        assert watched(source, frames + 4)[-1].shift > 1
    assert sum(adapting) <= 2


def found(scores):
    scores = torch.as_tensor(np.array(scores), dtype=torch.float32)
    return Detections(torch.zeros(*scores.shape, 4), torch.zeros_like(scores).long(), scores, scores != 0.7)


def test_certainty_counts_the_ten_best_valid_boxes():
    scores = [[0.7, 1, 0.5, math.nan, *[0] * 8], [0.1, 0.2, *[0.75] * 10]]
    assert certainty(found(scores)).tolist() == pytest.approx([math.log(100 * 2), 10 * math.log(4)])


@pytest.mark.parametrize(("effect", "trial_batches"), [(0.2, 4), (-0.2, 4), (0, 12)])
def test_the_guard_compares_until_it_is_clear_and_then_seldom(effect, trial_batches):
    guard, compared, plain = Guard(), [], np.full((4, 1), 0.3)
    corrected = 1 - (1 - plain) * np.exp(-effect + np.array([[0.1], [-0.1], [0.05], [-0.05]]))
    for number in range(50):
        assert not guard.objects or number >= 4
        if guard.is_due:
            guard.compare(found(corrected), found(plain))
            compared.append(number)
        else:
            guard.wait()
    assert compared == [*range(trial_batches), trial_batches + 15, trial_batches + 31]
    assert guard.gain == pytest.approx(effect, abs=1e-6) and (not effect or guard.objects == (effect < 0))


@pytest.mark.parametrize(("batch_size", "most_batches"), [(1, 16 + 16), (64, 16 + 4)])
def test_the_guard_changes_its_mind_soon_after_a_long_steady_scene(batch_size, most_batches):
    guard, objections = Guard(), []
    for corrected in [0.9] * 500 + [0.29] * 50:
        objections.append(guard.objects)
        if guard.is_due:
            guard.compare(found([[corrected]] * batch_size), found([[0.3]] * batch_size))
        else:
            guard.wait()
    assert 500 + 4 <= objections.index(True) <= 500 + most_batches and objections[-1]


@pytest.fixture(scope="module")
def equalise(trained, source):
    statistics = collect_appearance(trained, source.take(range(200)), AppearanceSettings(), FP32)
    return lambda **settings: Equalise(trained, EqualiseSettings(**settings), Context(FP32, statistics))


def test_it_mends_a_corrupted_domain_and_is_direct_test_on_the_clean_one_after(equalise, trained, source):
    clean = scenes(60)
    stream = [corrupted_segment(clean, "contrast"), Segment("clean", clean)]
    ours, direct = (
        list(run_stream(each, stream)) for each in (equalise(), method_for("direct", trained, source))
    )
    assert (
        direct[0].scores["mAP"]
        < 0.1 * direct[1].scores["mAP"]
        < 0.5 * direct[1].scores["mAP"]
        < ours[0].scores["mAP"]
    )
    assert np.array_equal(np.column_stack(ours[1].predictions), np.column_stack(direct[1].predictions))


def test_blank_frames_are_not_amplified_without_bound(equalise):
    method, seen = equalise(guard=False), []
    method.detector.register_forward_pre_hook(lambda _, given: seen.append(given[0].pixels.float()))
    steps = [method.step(batch(np.zeros((128, 192, 3)), noise(128, 192, 0.2))) for _ in range(3)]
    assert all(step.signals["adapting"] and not step.signals["non_finite"] for step in steps)
    assert seen[-1].std((2, 3)).max() < 8


def test_a_harmful_correction_gives_way_to_the_source_model_until_the_next_domain(
    equalise, trained, source, monkeypatch
):
    stream = [corrupted_segment(scenes(60), "speckle_noise", 1), corrupted_segment(scenes(60), "contrast")]
    runs = [
        run_stream(each, stream)
        for each in (equalise(), equalise(guard=False), method_for("direct", trained, source))
    ]
    with monkeypatch.context() as patch:
        patch.setattr(Equalise, "_changes", lambda _, own, domain: np.full_like(own, -9))
        ours, unguarded, direct = map(next, runs)
    assert unguarded.scores["mAP"] < 0.5 * direct.scores["mAP"] and unguarded.second_passes == 0
    assert [step["adapting"] for step in ours.steps] == [1] * 4 + [0] * 11 and 4 <= ours.second_passes < 8
    late, expected = (each.predictions.select(each.predictions.image >= 16) for each in (ours, direct))
    assert np.array_equal(np.column_stack(late), np.column_stack(expected))
    assert all(step["adapting"] for step in next(runs[0]).steps)


def test_a_dark_scene_of_full_contrast_keeps_its_black(equalise):
    method, seen, scene = equalise(guard=False), [], np.zeros((128, 192, 3))
    method.detector.register_forward_pre_hook(lambda _, given: seen.append(given[0].pixels.float()))
    scene[40:70, 30:50] = scene[90:110, 120:160] = 255
    assert method.step(batch(scene)).signals["adapting"] and seen[0].median() < 20
