import pytest
import safetensors.torch
import torch

from ctaod_core.detectors import boxes
from ctaod_core.detectors.detr import Detr
from ctaod_core.detectors.loading import load_detector
from ctaod_core.detectors.precision import frozen_copy
from ctaod_core.errors import InputError
from support import FP32, labelled_batch, scenes, tiny_stock_detr


def stock_inputs(images):
    mask = images.mask(*images.pixels.shape[2:], 1)
    mean, std = (
        torch.tensor(values)[:, None, None] for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    )
    return {"pixel_values": (images.pixels / 255 - mean) / std * mask, "pixel_mask": mask[:, 0].long()}


@torch.no_grad()
def test_outputs_equal_the_stock_models_with_padding(tmp_path):
    stock = tiny_stock_detr()
    stock.save_pretrained(tmp_path)
    images, _ = labelled_batch(scenes(2), [0, 1])
    images.sizes[1] = torch.tensor([96, 130])
    theirs = stock(**stock_inputs(images))
    detector = frozen_copy(load_detector(tmp_path), FP32)
    assert not [module for module in detector.modules() if "BatchNorm" in type(module).__name__]
    regions = detector(images).regions
    torch.testing.assert_close(regions.probabilities, theirs.logits.softmax(-1), atol=1e-3, rtol=0)
    torch.testing.assert_close(regions.regression, theirs.pred_boxes, atol=1e-3, rtol=0)


@torch.no_grad()
def test_losses_equal_the_stock_models():
    stock = tiny_stock_detr()
    images, targets = labelled_batch(scenes(1), [0])
    targets = targets._replace(valid=targets.is_object())
    wanted = boxes.to_centres(targets.xyxy[targets.valid] / images.extent())
    theirs = stock(
        **stock_inputs(images), labels=[{"class_labels": targets.labels[targets.valid], "boxes": wanted}]
    )
    ours = Detr(stock)(images, targets).region_losses
    torch.testing.assert_close(ours["class"].sum(), theirs.loss_dict["loss_ce"], rtol=1e-3, atol=0)
    torch.testing.assert_close(sum(loss.sum() for loss in ours.values()), theirs.loss, rtol=1e-3, atol=0)


@pytest.mark.parametrize("damage", ["drop", "reshape"])
def test_incomplete_weights_are_an_error(tmp_path, damage):
    tiny_stock_detr().save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["class_labels_classifier.weight"]
    if damage == "reshape":
        weights["class_labels_classifier.weight"] = torch.zeros(7, 32)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"class_labels_classifier\.weight"):
        load_detector(tmp_path)
