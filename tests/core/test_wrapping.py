"""A wrapped model gives the boxes that its own library gives."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_core.errors import InputError
from ctaod_core.live import AdaptiveDetector
from support import CLASSES, scenes, tiny_stock_detr

FRAME = scenes(1).image(0)  # 192 x 128
SIZE = {"num_classes": 3, "min_size": 128, "max_size": 256}


def resnet_fpn(**options):
    return resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, **options
    )


def faster_rcnn(**options):
    anchors = AnchorGenerator([(size,) for size in (12, 24, 48, 96, 192)], [(0.7, 2.5)] * 5)
    own = {
        "rpn_pre_nms_top_n_test": 60,
        "rpn_post_nms_top_n_test": 60,
        "box_nms_thresh": 0.3,
        "image_mean": [0.3] * 3,
    }
    return detection.FasterRCNN(resnet_fpn(), rpn_anchor_generator=anchors, **SIZE, **own | options)


TORCHVISION = {
    "imported": faster_rcnn,
    "other proposals": lambda: faster_rcnn(rpn_nms_thresh=0.3),
    "mobilenet": lambda: detection.fasterrcnn_mobilenet_v3_large_fpn(
        weights_backbone=None, box_score_thresh=0, **SIZE
    ),
    "retinanet": lambda: detection.RetinaNet(resnet_fpn(), score_thresh=0, detections_per_img=30, **SIZE),
    "fcos": lambda: detection.FCOS(resnet_fpn(), score_thresh=0, detections_per_img=30, **SIZE),
}


def calibrated(model, backbone):
    """Norms that are far from the identity, and keep the features' size."""
    for module in backbone.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        backbone.train()(torch.stack([to_tensor(scenes(4).image(row)) for row in range(4)]))
    return model.eval()


def assert_same(ours, theirs, first_label=0):
    kept = theirs["labels"] >= first_label
    xyxy, labels, scores = (theirs[name][kept].numpy() for name in ("boxes", "labels", "scores"))
    assert len(scores) > 3
    np.testing.assert_allclose(ours.scores, np.sort(scores)[::-1], atol=1e-3)
    distance = np.abs(ours.xyxy[:, None] - xyxy).max(2) + (ours.labels[:, None] + first_label != labels)
    assert np.quantile(distance.min(0), 0.9) < 0.2  # scores that tie may keep other boxes


@pytest.fixture(scope="module")
def adapts(workspace):
    """The default method runs on it in bf16, changes the boxes, and leaves the model alone."""

    def check(model, **options):
        before = copy.deepcopy(model.state_dict())
        detector = AdaptiveDetector(
            model, workspace / "coco/val2017", precision="bf16", source_images=10, **options
        )
        dark = [scenes(6).image(row).point(lambda level: level // 8) for row in range(6)]
        found = [detector(frame) for frame in dark]
        assert detector.signals["adapting"] and np.isfinite(found[-1].xyxy).all() and len(found[-1].scores)
        assert (
            not torch.equal(*detector.method.state.moments) and detector.method.state.moments.isfinite().all()
        )
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    return check


@pytest.mark.parametrize("kind", TORCHVISION)
def test_torchvision(kind, adapts):
    torch.manual_seed(0)
    model = calibrated(model := TORCHVISION[kind](), model.backbone)
    wrapped = AdaptiveDetector(model, method="direct", precision="fp32", classes=CLASSES)
    assert isinstance(wrapped.method.detector, FasterRcnn) == (kind == "imported")
    with torch.no_grad():
        assert_same(ours := wrapped(FRAME), model([to_tensor(FRAME)])[0], first_label=1)
    assert set(ours.names) <= set(CLASSES)
    adapts(model)


def test_a_backbone_that_lists_its_norms_last_is_not_folded_wrongly():
    class Backbone(torch.nn.Module):
        out_channels = 16

        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Conv2d(3, 16, 4, 4), torch.nn.Conv2d(16, 16, 4, 4)
            self.first_norm, self.second_norm = torch.nn.BatchNorm2d(16), torch.nn.BatchNorm2d(16)

        def forward(self, pixels):
            return self.second_norm(self.second(self.first_norm(self.first(pixels)).relu()))

    torch.manual_seed(0)
    anchors = AnchorGenerator([(32, 64)], [(1,)])
    model = detection.FasterRCNN(Backbone(), rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=20, **SIZE)
    wrapped = AdaptiveDetector(calibrated(model, model.backbone), method="direct", precision="fp32")
    with torch.no_grad():
        assert_same(wrapped(FRAME), model([to_tensor(FRAME)])[0], first_label=1)


def detr_family(kind):
    small = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 20, "num_labels": 2}
    small |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    if kind.startswith("rt_detr"):
        sizes = {
            "embedding_size": 16,
            "hidden_sizes": [16, 24, 32, 48],
            "depths": [1] * 4,
            "layer_type": "basic",
        }
        small |= {"backbone_config": transformers.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4])}
        small |= {
            "encoder_in_channels": [24, 32, 48],
            "encoder_hidden_dim": 32,
            "decoder_in_channels": [32] * 3,
        }
    elif kind != "d_fine":
        stages = (2, 3, 4) if kind == "deformable_detr" else (1, 2, 3, 4)
        small |= {"backbone_config": transformers.TimmBackboneConfig(backbone="resnet18", out_indices=stages)}
    else:
        small = {"num_queries": 20, "num_labels": 2, "decoder_layers": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(
        transformers.AutoConfig.for_model(kind, **small)
    )
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Conv2d) or (isinstance(module, torch.nn.Linear) and "class" in name):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    return model.eval()


@pytest.mark.parametrize(
    "kind", ["detr", "rt_detr", "rt_detr_v2", "d_fine", "conditional_detr", "dab-detr", "deformable_detr"]
)
def test_transformers(kind, adapts, tmp_path):
    model = tiny_stock_detr() if kind == "detr" else detr_family(kind)
    if kind in ("rt_detr", "rt_detr_v2", "d_fine"):
        processor = transformers.RTDetrImageProcessorPil(size={"height": 128, "width": 128})
    else:
        maker = (
            transformers.DetrImageProcessor if kind == "detr" else transformers.DeformableDetrImageProcessor
        )
        processor = maker(size={"shortest_edge": 128, "longest_edge": 213})
    with torch.no_grad():
        output = model(**processor(FRAME, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0, [FRAME.size[::-1]])
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        assert_same(
            AdaptiveDetector(given, method="direct", precision="fp32", short_side=128)(FRAME), expected
        )
    adapts(model, short_side=128)


def test_what_cannot_be_wrapped_or_adapted_is_refused(workspace):
    with pytest.raises(InputError, match="cannot wrap a Linear"):
        AdaptiveDetector(torch.nn.Linear(1, 1), method="direct")
    with pytest.raises(InputError, match="adapt it with `equalise`"):
        AdaptiveDetector(TORCHVISION["fcos"](), workspace / "coco", method="align", classes=CLASSES)
    with pytest.raises(InputError, match="works on losses and object features, and this model shows none"):
        AdaptiveDetector(TORCHVISION["fcos"](), method="mean-teacher", classes=CLASSES)
