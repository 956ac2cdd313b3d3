import argparse

import pytest
import torch
from torchvision.models import detection

from ctaod_core.detectors.loading import load_detector
from ctaod_core.detectors.precision import frozen_copy
from ctaod_core.detectors.torchvision_import import NAMED_WEIGHTS, import_torchvision
from ctaod_core.errors import InputError
from support import CLASSES, FP32, labelled_batch, scenes


def stock_model(builder, classes=91):
    """Random weights, with norm statistics and heads scaled so that detections are many and distinct."""
    torch.manual_seed(0)
    model = builder(weights=None, weights_backbone=None, num_classes=classes, min_size=128, max_size=213)
    images, targets = batch_for_stock()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.2, 0.6)
            torch.nn.init.normal_(module.bias, std=0.1)
    with torch.no_grad():
        model.train()(images, targets)
        model.rpn.head.cls_logits.weight *= 20
        model.roi_heads.box_predictor.cls_score.weight *= 15
    return model.eval()


def batch_for_stock():
    images, targets = labelled_batch(scenes(2), [0, 1])
    keep = targets.is_object()
    listed = [{"boxes": targets.xyxy[n, keep[n]], "labels": targets.labels[n, keep[n]] + 1} for n in range(2)]
    return list(images.pixels.float() / 255), listed


@pytest.fixture(scope="module")
def stock():
    return stock_model(detection.fasterrcnn_resnet50_fpn)


@torch.no_grad()
def assert_same_detections(detector, stock):
    images, _ = labelled_batch(scenes(2, seed=1), [0, 1])
    images.sizes[1, 1] = 150  # a narrower image, so that padding and clipping count
    expected = stock([pixels[:, :h, :w].float() / 255 for pixels, (h, w) in zip(*images, strict=True)])
    found = detector.detect(images, detector(images).regions)
    for image, theirs in enumerate(expected):
        xyxy, labels, scores = (field[image][found.valid[image]] for field in found[:3])
        assert len(scores) == len(theirs["scores"]) > 20
        torch.testing.assert_close(scores, theirs["scores"], atol=1e-4, rtol=0)
        # Scores that tie to rounding may swap places, so each box looks for its twin.
        distance = torch.cdist(xyxy, theirs["boxes"], p=torch.inf) + (labels[:, None] + 1 != theirs["labels"])
        assert distance.amin(0).max() < 0.01 and distance.amin(1).max() < 0.01


def test_the_first_version_matches_from_a_training_checkpoint(stock, tmp_path):
    torch.save({"model": stock.state_dict(), "args": argparse.Namespace(lr=0.1)}, tmp_path / "model.pth")
    detector = load_detector(tmp_path / "model.pth")
    assert detector.classes[:3] == ("person", "bicycle", "car")
    assert_same_detections(detector, stock)
    assert_same_detections(frozen_copy(detector, FP32), stock)


def test_the_second_version_matches_with_custom_classes():
    stock = stock_model(detection.fasterrcnn_resnet50_fpn_v2, classes=3)
    with pytest.raises(InputError, match=r"2 classes.*`classes`"):
        import_torchvision(stock.state_dict(), "model.pth")
    detector = import_torchvision(stock.state_dict(), "model.pth", CLASSES)
    assert_same_detections(frozen_copy(detector, FP32), stock)


def test_a_weights_name_reads_torchvisions_cache_and_its_old_key_names(stock, tmp_path, monkeypatch):
    name = "FasterRCNN_ResNet50_FPN_Weights.COCO_V1"
    published = {}
    for key, value in stock.state_dict().items():
        if key.startswith("backbone.fpn"):
            key = key.replace(".0.weight", ".weight").replace(".0.bias", ".bias")
        if not key.endswith("num_batches_tracked"):
            published[key.replace("rpn.head.conv.0.0.", "rpn.head.conv.")] = value
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(published, tmp_path / "hub/checkpoints" / NAMED_WEIGHTS[name].url.rpartition("/")[2])
    assert_same_detections(load_detector(name), stock)


def test_losses_equal_torchvisions_when_nothing_is_left_to_chance(stock, monkeypatch):
    """With room for every anchor and proposal, both samplers take all of them."""
    monkeypatch.setattr("ctaod_core.detectors.proposal_head._ANCHORS_PER_IMAGE", 100_000)
    monkeypatch.setattr(stock.rpn.fg_bg_sampler, "batch_size_per_image", 100_000)
    monkeypatch.setattr(stock.roi_heads.fg_bg_sampler, "batch_size_per_image", 100_000)
    monkeypatch.setattr(stock.rpn, "_pre_nms_top_n", {"training": 200})
    monkeypatch.setattr(stock.rpn, "_post_nms_top_n", {"training": 200})
    for module in (stock, stock.rpn, stock.roi_heads):
        monkeypatch.setattr(module, "training", True)
    detector = import_torchvision(stock.state_dict(), "model.pth")
    detector.settings = detector.settings.model_copy(
        update={"training_proposals": 200, "training_regions": 100_000}
    )
    images, targets = labelled_batch(scenes(2), [0])
    with torch.no_grad():
        theirs = stock(*(part[:1] for part in batch_for_stock()))
        output = detector(images, targets._replace(valid=targets.is_object()))
    ours = {name: loss.sum() for name, loss in (output.region_losses | output.image_losses).items()}
    names = {
        "class": "classifier",
        "box": "box_reg",
        "proposal_objectness": "objectness",
        "proposal_box": "rpn_box_reg",
    }
    torch.testing.assert_close(
        ours, {own: theirs[f"loss_{name}"] for own, name in names.items()}, rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("backbone.body.layer2.1.conv2.weight"), "missing, such as .*layer2.1.conv2"),
        (
            lambda state: state.update({"roi_heads.mask_head.weight": torch.ones(1)}),
            "not part of this detector",
        ),
        (lambda state: state.update({"rpn.head.cls_logits.bias": torch.ones(9)}), "wrong shape"),
        (lambda state: state.update({"rpn.head.cls_logits.bias": torch.full((3,), torch.nan)}), "not finite"),
        (lambda state: [state.pop(key) for key in list(state) if "backbone" not in key], "not a whole"),
    ],
)
def test_mismatched_weights_are_an_error(stock, change, message):
    state = dict(stock.state_dict())
    change(state)
    with pytest.raises(InputError, match=f"model.pth: .*{message}"):
        import_torchvision(state, "model.pth")


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Payload()}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="without running its code"):
        load_detector(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()
