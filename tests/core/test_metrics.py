import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

from ctaod_core.data.class_maps import relabel
from ctaod_core.data.reading import read_dataset
from ctaod_core.metrics.bootstrap import bootstrap_scores, gain_of, weighted_map
from ctaod_core.metrics.coco import coco_scores
from ctaod_core.metrics.memory import PeakMemory
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.metrics.voc import voc_summary, weighted_ap50
from ctaod_core.runtime import keep_freed_memory
from support import scenes, write_coco

SCENES = scenes(25)


def noisy_predictions(dataset, seed, noise=2.0):
    random, objects = np.random.default_rng(seed), dataset.objects
    picked = objects.select(np.sort(random.integers(len(objects.label), size=2 * len(objects.label))))
    xyxy = picked.xyxy + random.normal(0, noise, picked.xyxy.shape)
    xyxy[:, 2:] = np.maximum(xyxy[:, 2:], xyxy[:, :2] + 1)
    label = np.where(random.random(len(xyxy)) < 0.1, 0, picked.label)
    return Predictions(picked.image, xyxy.astype(np.float32), label, random.random(len(xyxy), np.float32))


def paired_gain(ours, theirs):
    return gain_of(bootstrap_scores(SCENES, ours) - bootstrap_scores(SCENES, theirs))


def assert_equals_pycocotools(path, seed):
    dataset, truth = read_dataset(path), COCO(str(path))
    image, xyxy, label, score = predictions = noisy_predictions(dataset, seed)
    xyxy, ids, categories = xyxy.astype(float), np.array(sorted(truth.imgs)), np.array(sorted(truth.cats))
    rows = np.column_stack([ids[image], xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2], score, categories[label]])
    evaluation = COCOeval(truth, truth.loadRes(rows), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    scores = coco_scores(dataset, predictions)
    assert 0.05 < scores["mAP"] < 0.9
    assert [scores["mAP"], scores["AP50"]] == pytest.approx(evaluation.stats[:2], abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_pycocotools(tmp_path, seed):
    assert_equals_pycocotools(write_coco(tmp_path, SCENES), seed)


def test_scores_equal_pycocotools_on_real_annotations(samples):
    assert_equals_pycocotools(samples / "data/coco/annotations/instances_val2017.json", 0)


def naive_voc(dataset, predictions, label):
    objects, taken, hits = dataset.objects.select(dataset.objects.label == label), set(), []
    for index in np.argsort(-predictions.score):
        if predictions.label[index] == label:
            pair = (torch.tensor(boxes).double() for boxes in (predictions.xyxy[index, None], objects.xyxy))
            overlap = box_iou(*pair)[0].numpy() * (objects.image == predictions.image[index])
            if overlap.max() < 0.5:
                hits.append(False)
            elif not objects.ignore[best := overlap.argmax()]:
                hits.append(best not in taken)
                taken.add(best)
    recall, precision = (
        np.cumsum(hits) / (~objects.ignore).sum(),
        np.cumsum(hits) / (np.arange(len(hits)) + 1),
    )
    return sum(step * precision[rank:].max() for rank, step in enumerate(np.diff(recall, prepend=0)))


@given(st.integers(0, 10_000))
def test_voc_equals_its_naive_form(seed):
    difficult = np.random.default_rng(seed).random(len(SCENES.objects.label)) < 0.2
    dataset = SCENES.with_objects(SCENES.objects._replace(ignore=difficult))
    predictions = noisy_predictions(dataset, seed, noise=3)
    expected = np.mean([naive_voc(dataset, predictions, label) for label in (0, 1)])
    assert voc_summary(dataset, predictions)["AP50"] == pytest.approx(expected) and 0.1 < expected < 0.95


def test_no_detections_score_zero():
    nothing = Predictions._make(field[:0] for field in noisy_predictions(SCENES, 0))
    assert coco_scores(SCENES, nothing)["mAP"] == 0
    assert paired_gain(nothing, nothing) == (0, 0, 0)


def test_a_region_ignored_for_all_classes_absorbs_false_positives():
    objects = SCENES.objects
    # Every person is called a car, with more confidence than the real cars.
    predictions = Predictions(objects.image, objects.xyxy, 0 * objects.label, 0.5 + 0.4 * objects.label)
    assert coco_scores(relabel(SCENES, ["car"]).dataset, predictions)["mAP"] < 0.8
    assert coco_scores(relabel(SCENES, ["car"], {"person": "ignore"}).dataset, predictions)["mAP"] > 0.97


def resampled(seed):
    predictions = noisy_predictions(SCENES, seed)
    rows = np.random.default_rng(seed).integers(len(SCENES), size=len(SCENES))
    parts = [
        Predictions._make(
            field[predictions.image == row]
            for field in predictions._replace(image=0 * predictions.image + new)
        )
        for new, row in enumerate(rows)
    ]
    copies = np.bincount(rows, minlength=len(SCENES))[None].astype(np.float32)
    return SCENES.take(rows), Predictions.join(parts), copies


@given(st.integers(0, 10_000))
def test_a_bootstrap_draw_equals_scoring_the_resampled_images(seed):
    dataset, predictions, copies = resampled(seed)
    weighted = weighted_map(SCENES, noisy_predictions(SCENES, seed), copies)[0]
    assert weighted == pytest.approx(coco_scores(dataset, predictions)["mAP"], abs=1e-6)


@given(st.integers(0, 10_000))
def test_a_voc_bootstrap_draw_equals_scoring_the_resampled_images(seed):
    dataset, predictions, copies = resampled(seed)
    weighted = weighted_ap50(SCENES, noisy_predictions(SCENES, seed), copies).mean()
    assert weighted == pytest.approx(voc_summary(dataset, predictions)["AP50"])


def test_the_interval_separates_a_real_gain_from_noise():
    sharp, other, blurred = (
        noisy_predictions(SCENES, seed, noise) for seed, noise in ((0, 1), (1, 1), (0, 4))
    )
    gain, noise = paired_gain(sharp, blurred), paired_gain(sharp, other)
    assert gain.mean == pytest.approx(coco_scores(SCENES, sharp)["mAP"] - coco_scores(SCENES, blurred)["mAP"])
    assert 0 < gain.low < gain.mean < gain.high
    assert noise.low < 0 < noise.high


def test_peak_memory_is_not_carried_over():
    keep_freed_memory()
    with PeakMemory(torch.device("cpu")) as heavy:
        torch.ones(2**27).sum()  # 512 MB
    with PeakMemory(torch.device("cpu")) as light:
        torch.ones(10).sum()
    assert 400 < heavy.megabytes - light.megabytes < 700
