"""The import against a naive detector that reads detectron2's weight names and shares no code with ours."""

import functools
import math
import pickle
import shlex
import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torchvision import ops

from ctaod_core.adaptation.adaptors import AdaptorSettings, attach_adaptors
from ctaod_core.data.records import Images
from ctaod_core.detectors.checkpoints import detector_bytes
from ctaod_core.detectors.detectron2_import import import_detectron2
from ctaod_core.detectors.loading import load_detector
from ctaod_core.detectors.precision import frozen_copy
from ctaod_core.errors import InputError
from support import CLASSES, FP32, tiny_detector

BODY, RPN = "backbone.bottom_up", "proposal_generator.rpn_head"
BGR_MEAN, BGR_STD = torch.tensor([103.53, 116.28, 123.675]), torch.tensor([57.375, 57.12, 58.395])
# No stage is whole windows of 7, P6 does not divide the canvas, and the second image is padded.
CANVAS, SIZES = (160, 288), [(160, 288), (139, 230)]


class NaiveDetector:
    """Draws each weight when it is first used, so one run leaves a whole checkpoint in `state`."""

    def __init__(self, backbone, classes=2):
        self.backbone, self.classes, self.state = backbone, classes, {}
        self.rgb, self.stride_in_1x1 = False, True
        self.std = BGR_STD if backbone == "swin" else torch.ones(3)
        self.generator = torch.Generator().manual_seed(0)

    def weight(self, name, *shape, spread=0.1, centre=0.0):
        if name not in self.state:
            self.state[name] = centre + spread * torch.randn(shape, generator=self.generator)
        return self.state[name]

    def conv(self, name, x, width, kernel, stride=1, gain=1.0, bias=True):
        spread = gain / math.sqrt(x.shape[1] * kernel**2)
        weight = self.weight(f"{name}.weight", width, x.shape[1], kernel, kernel, spread=spread)
        bias = self.weight(f"{name}.bias", width) if bias else None
        return functional.conv2d(x, weight, bias, stride, kernel // 2 if kernel % 2 else 0)

    def linear(self, name, x, width, gain=1.0, bias=True):
        weight = self.weight(f"{name}.weight", width, x.shape[-1], spread=gain / math.sqrt(x.shape[-1]))
        return functional.linear(x, weight, self.weight(f"{name}.bias", width) if bias else None)

    def conv_norm(self, name, x, width, kernel, stride=1, gain=1.0):
        x = self.conv(name, x, width, kernel, stride, gain, bias=False)
        parts = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        values = [self.weight(f"{name}.norm.{part}", width, centre=centre) for part, centre in parts.items()]
        return functional.batch_norm(x, *values)

    def layer_norm(self, name, x, eps):
        scale = self.weight(f"{name}.weight", x.shape[-1], centre=1)
        return functional.layer_norm(x, x.shape[-1:], scale, self.weight(f"{name}.bias", x.shape[-1]), eps)

    def resnet(self, x):
        x = self.conv_norm(f"{BODY}.stem.conv1", x, 64, 7, 2, gain=self.std.mean() / 60).relu()
        x = functional.max_pool2d(x, 3, 2, 1)
        for stage, depth in enumerate((3, 4, 6, 3)):
            for block in range(depth):
                name, width = f"{BODY}.res{stage + 2}.{block}", 64 << stage
                stride = 2 if stage and not block else 1
                first, second = (stride, 1) if self.stride_in_1x1 else (1, stride)
                branch = self.conv_norm(f"{name}.conv1", x, width, 1, first).relu()
                branch = self.conv_norm(f"{name}.conv2", branch, width, 3, second).relu()
                shortcut = x if block else self.conv_norm(f"{name}.shortcut", x, 4 * width, 1, stride)
                x = (shortcut + self.conv_norm(f"{name}.conv3", branch, 4 * width, 1, gain=0.5)).relu()
            yield x

    def attention(self, name, x, shift):
        """Window by window on the padded map; a shift only moves the lines between the windows."""
        _, height, width, channels = x.shape
        x, heads = functional.pad(x, (0, 0, 0, -width % 7, 0, -height % 7)), channels // 32
        qkv = self.linear(f"{name}.qkv", x, 3 * channels)
        table = self.weight(f"{name}.relative_position_bias_table", 13 * 13, heads, spread=1)
        self.state[f"{name}.relative_position_index"] = torch.zeros(49, 49, dtype=torch.long)
        mixed = torch.zeros_like(x)
        for rows in torch.arange(x.shape[1]).tensor_split(list(range(shift or 7, x.shape[1], 7))):
            for columns in torch.arange(x.shape[2]).tensor_split(list(range(shift or 7, x.shape[2], 7))):
                row, column = torch.cartesian_prod(rows, columns).T
                query, key, value = qkv[:, row, column].unflatten(-1, (3, heads, 32)).permute(2, 0, 3, 1, 4)
                bias = table.view(13, 13, heads)[row[:, None] - row + 6, column[:, None] - column + 6]
                shares = (query @ key.mT / math.sqrt(32) + bias.permute(2, 0, 1)).softmax(-1)
                mixed[:, row, column] = (shares @ value).transpose(1, 2).flatten(2)
        return self.linear(f"{name}.proj", mixed[:, :height, :width], channels)

    def swin(self, x):
        x = self.conv(f"{BODY}.patch_embed.proj", x, 96, 4, 4).permute(0, 2, 3, 1)
        x = self.layer_norm(f"{BODY}.patch_embed.norm", x, 1e-5)
        for stage, depth in enumerate((2, 2, 6, 2)):
            width = 96 << stage
            for block in range(depth):
                name, shift = f"{BODY}.layers.{stage}.blocks.{block}", 3 * (block % 2)
                x = x + self.attention(f"{name}.attn", self.layer_norm(f"{name}.norm1", x, 1e-6), shift)
                hidden = self.linear(f"{name}.mlp.fc1", self.layer_norm(f"{name}.norm2", x, 1e-6), 4 * width)
                x = x + self.linear(f"{name}.mlp.fc2", functional.gelu(hidden), width)
            yield self.layer_norm(f"{BODY}.norm{stage}", x, 1e-5).permute(0, 3, 1, 2)
            if stage < 3:
                name = f"{BODY}.layers.{stage}.downsample"
                x = torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], -1)
                x = self.layer_norm(f"{name}.norm", x, 1e-6)
                x = self.linear(f"{name}.reduction", x, 2 * width, bias=False)

    def pyramid(self, images):
        pixels = torch.zeros(images.pixels.shape)
        for number, (height, width) in enumerate(images.sizes):
            bgr = images.pixels[number, :, :height, :width].flip(0)
            pixels[number, :, :height, :width] = (bgr - BGR_MEAN[:, None, None]) / self.std[:, None, None]
        stages = list(getattr(self, self.backbone)(pixels.flip(1) if self.rgb else pixels))
        levels, above = {}, 0
        for level in (5, 4, 3, 2):
            merged = self.conv(f"backbone.fpn_lateral{level}", stages[level - 2], 32, 1) + above
            levels[level] = self.conv(f"backbone.fpn_output{level}", merged, 32, 3)
            above = merged.repeat_interleave(2, 2).repeat_interleave(2, 3)
        return dict(sorted(levels.items())) | {6: functional.max_pool2d(levels[5], 1, 2)}

    def proposals(self, levels, size):
        found = []
        for level, cells in levels.items():
            hidden = self.conv(f"{RPN}.conv", cells, 32, 3).relu()
            logits = self.conv(f"{RPN}.objectness_logits", hidden, 3, 1).flatten()  # ratio, row, column
            deltas = (
                self.conv(f"{RPN}.anchor_deltas", hidden, 12, 1, gain=0.1).view(3, 4, -1).mT.flatten(0, 1)
            )
            row, column = torch.cartesian_prod(*map(torch.arange, cells.shape[2:])).T * 2**level
            anchors = cell_anchors(level)[:, None] + torch.stack([column, row, column, row], -1)
            scores, best = logits.topk(min(1000, len(logits)))
            boxes = ops.clip_boxes_to_image(moved(anchors.flatten(0, 1)[best], deltas[best]), size)
            keep = ops.nms(boxes, scores, 0.7)
            keep = keep[ops.box_area(boxes[keep]) > 0]
            found.append((boxes[keep], scores[keep]))
        boxes, scores = map(torch.cat, zip(*found, strict=True))
        return boxes[scores.argsort(descending=True)[:1000]]

    def detections(self, levels, size):
        """For one image: its proposals, and the final boxes, labels and scores."""
        regions = self.proposals(levels, size)
        own_level = (4 + (ops.box_area(regions).sqrt() / 224).log2()).floor().clamp(2, 5)
        pooled = torch.zeros(len(regions), 32, 7, 7)
        for level in range(2, 6):
            own = own_level == level
            pooled[own] = ops.roi_align(levels[level], [regions[own]], 7, 2**-level, 0, aligned=True)
        hidden = self.linear("roi_heads.box_head.fc1", pooled.flatten(1), 64).relu()
        hidden = self.linear("roi_heads.box_head.fc2", hidden, 48).relu()
        scores = self.linear("roi_heads.box_predictor.cls_score", hidden, self.classes + 1).softmax(1)
        deltas = self.linear("roi_heads.box_predictor.bbox_pred", hidden, 4 * self.classes)
        region, labels = (scores[:, :-1] > 0.05).nonzero().T
        deltas = deltas.view(-1, self.classes, 4)[region, labels] / torch.tensor([10, 10, 5, 5])
        boxes, scores = ops.clip_boxes_to_image(moved(regions[region], deltas), size), scores[region, labels]
        keep = ops.batched_nms(boxes, scores, labels, 0.5)
        keep = keep[ops.box_area(boxes[keep]) > 0][:100]
        return regions, boxes[keep], labels[keep], scores[keep]

    def __call__(self, images):
        levels = self.pyramid(images)
        return levels, [
            self.detections({level: cells[number, None] for level, cells in levels.items()}, size)
            for number, size in enumerate(images.sizes.tolist())
        ]


def cell_anchors(level):
    side = 8 * 2**level
    sides = torch.tensor([[side / math.sqrt(ratio), side * math.sqrt(ratio)] for ratio in (0.5, 1, 2)])
    return torch.cat([-sides, sides], 1) / 2


def moved(boxes, deltas):
    centres, sides = ops.box_convert(boxes, "xyxy", "cxcywh").split(2, 1)
    boxes = torch.cat([centres + deltas[:, :2] * sides, sides * deltas[:, 2:].exp()], 1)
    return ops.box_convert(boxes, "cxcywh", "xyxy")


def batch():
    pixels = torch.randint(256, (2, 3, *CANVAS), generator=torch.Generator().manual_seed(1))
    return Images(pixels.byte(), torch.tensor(SIZES))


@functools.cache
def reference(backbone):
    naive = NaiveDetector(backbone)
    return naive.state, naive(batch())


def assert_same_boxes(ours, theirs):
    # Scores that tie to rounding may swap places, so each box looks for its twin.
    distance = torch.cdist(ours, theirs, p=torch.inf)
    assert len(ours) == len(theirs) > 20
    assert distance.amin(0).max() < 0.01 and distance.amin(1).max() < 0.01


@torch.no_grad()
def assert_same_results(detector, expected):
    images, (levels, per_image) = batch(), expected
    output = detector(images)
    for ours, theirs in zip(output.feature_maps, levels.values(), strict=True):
        torch.testing.assert_close(ours.values, theirs, atol=1e-4, rtol=0)
    found = detector.detect(images, output.regions)
    for image, (regions, boxes, labels, scores) in enumerate(per_image):
        assert_same_boxes(output.regions.xyxy[image, output.regions.valid[image]], regions)
        our_boxes, our_labels, our_scores = (field[image, found.valid[image]] for field in found[:3])
        assert_same_boxes(torch.column_stack([our_boxes, our_labels]), torch.column_stack([boxes, labels]))
        torch.testing.assert_close(our_scores, scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("backbone", "adaptor_parameters"), [("resnet", 211_702), ("swin", 148_170)])
def test_a_training_checkpoint_matches_through_saving_freezing_and_adaptors(
    backbone, adaptor_parameters, tmp_path
):
    state, expected = reference(backbone)
    optimizer = torch.optim.AdamW([torch.zeros(1)]).state_dict()
    trainer = {
        "iteration": 9,
        "hooks": {"LRScheduler": {"last_epoch": 9}},
        "_trainer": {"optimizer": optimizer},
    }
    torch.save({"model": state, "trainer": trainer, "iteration": 9}, tmp_path / "model.pth")
    detector = load_detector(tmp_path / "model.pth", CLASSES)
    assert_same_results(detector, expected)

    (tmp_path / "model.safetensors").write_bytes(detector_bytes(detector))
    frozen = frozen_copy(load_detector(tmp_path / "model.safetensors"), FP32)
    adaptors = attach_adaptors(frozen.backbone, AdaptorSettings(r=32), seed=0)
    assert sum(parameter.numel() for parameter in adaptors.parameters()) == adaptor_parameters
    assert_same_results(frozen, expected)
    frozen(batch()).regions.features.square().mean().backward()
    assert all(adaptor.up_weight.grad.norm() > 0 for adaptor in adaptors)


@torch.no_grad()
def test_detectron2s_settings_keep_inference_one_graph_of_fixed_shapes():
    """A host synchronisation or a data-dependent shape would break the graph."""
    detector = tiny_detector("swin-mini", detection_swin=True, exact_anchors=True, aligned_pooling=True)

    def features(images):
        return detector(images).regions.features

    torch.compiler.reset()
    compiled = torch.compile(features, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(batch()), features(batch()))


def test_an_older_mask_rcnn_with_rgb_pixel_statistics_follows_them():
    naive = NaiveDetector("resnet", classes=80)
    naive.rgb, naive.std, naive.stride_in_1x1 = True, BGR_STD, False
    expected = naive(batch())
    state = naive.state | {
        "pixel_mean": BGR_MEAN.flip(0).view(3, 1, 1),
        "pixel_std": BGR_STD.flip(0).view(3, 1, 1),
        "roi_heads.mask_head.deconv.bias": torch.ones(256),
        **{f"proposal_generator.anchor_generator.cell_anchors.{n}": cell_anchors(n + 2) for n in range(5)},
    }
    detector = import_detectron2(state, "model.pth")
    assert (detector.classes[0], detector.classes[-1]) == ("person", "toothbrush")
    assert_same_results(detector, expected)


def test_other_classes_than_cocos_need_names():
    with pytest.raises(InputError, match=r"model.pth: .*2 classes.*`classes`"):
        import_detectron2(reference("resnet")[0], "model.pth")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{BODY}.res3.1.conv2.norm.running_var", None, "missing, such as .*layer2.1.bn2"),
        (f"{BODY}.stem.conv1.weight", None, "not a whole"),
        ("roi_heads.box_predictor.cls_score.bias", None, "classifier is missing"),
        ("backbone.fpn_output2.norm.weight", torch.ones(32), "not part of this detector"),
        ("roi_heads.box_predictor.bbox_pred.bias", torch.ones(4), "wrong shape"),
        ("roi_heads.box_head.fc1.weight", torch.ones(64, 50), "misshapen"),
        ("pixel_mean", torch.full((3, 1, 1), 127.0), "pixel mean"),
        ("proposal_generator.anchor_generator.cell_anchors.0", cell_anchors(3), "anchors"),
    ],
)
def test_mismatched_weights_are_an_error(name, value, message):
    state = {
        key: tensor for key, tensor in (reference("resnet")[0] | {name: value}).items() if tensor is not None
    }
    with pytest.raises(InputError, match=f"model.pth: .*{message}"):
        import_detectron2(state, "model.pth", CLASSES)


def test_a_model_zoo_pickle_is_refused_with_a_command_that_converts_it(tmp_path):
    state, expected = reference("resnet")
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "zoo"}, protocol=2))
    with pytest.raises(InputError, match=r"model.pkl: .*without running its code") as refusal:
        load_detector(tmp_path / "model.pkl", CLASSES)
    arguments = shlex.split(str(refusal.value).partition("convert it: python")[2])
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
    assert_same_results(load_detector(tmp_path / "model.pth", CLASSES), expected)
