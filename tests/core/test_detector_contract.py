"""What every detector must do."""

import subprocess
import sys

import pytest
import torch

from ctaod_core.data.records import Targets
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.checkpoints import detector_bytes
from ctaod_core.detectors.detr import Detr
from ctaod_core.detectors.loading import load_detector
from ctaod_core.detectors.precision import frozen_copy
from ctaod_core.errors import InputError
from ctaod_core.runtime import Runtime
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.loop import Trainer
from ctaod_core.training.settings import TrainingSettings
from support import (
    COMPARED,
    FP32,
    ROOT,
    TINY_TRAINING,
    labelled_batch,
    scenes,
    tiny,
    tiny_detector,
    tiny_stock_detr,
)

TRAINABLE = ["resnet-mini", "swin-mini", "vit-mini", "retinanet", *COMPARED]


@pytest.fixture(params=[*TRAINABLE, "detr"])
def detector(request):
    return Detr(tiny_stock_detr()) if request.param == "detr" else trainable(request.param)


def trainable(kind):
    return tiny_detector(kind) if kind.endswith("-mini") else tiny(kind)


@pytest.fixture
def batch():
    return labelled_batch(scenes(2), [0, 1])


def total_loss(output):
    return sum(loss.sum() for loss in (output.region_losses | output.image_losses).values())


def test_every_architecture_is_under_contract():
    assert ARCHITECTURES.names() == sorted(["faster-rcnn", "retinanet", *COMPARED])


def test_losses_are_unreduced_and_reach_every_weight(detector, batch):
    output = detector.train().requires_grad_()(*batch)
    assert all(loss.shape == output.regions.valid.shape for loss in output.region_losses.values())
    assert output.regions.probabilities.shape[-1] == len(detector.classes) + 1
    total_loss(output).backward()
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters())


def test_an_image_without_objects_gives_finite_gradients(detector, batch):
    images, targets = batch
    output = detector.train()(images, targets._replace(valid=targets.valid & False, xyxy=targets.xyxy * 0))
    total_loss(output).backward()
    assert output.mean_losses()["box"] == 0 < output.mean_losses()["class"]
    assert all(
        parameter.grad.isfinite().all() for parameter in detector.parameters() if parameter.grad is not None
    )


def test_an_image_inside_one_ignore_region_gives_no_loss(detector, batch):
    images, targets = batch
    everywhere = torch.tensor([-2e3, -2e3, 2e3, 2e3]).expand_as(targets.xyxy)
    assert total_loss(detector(images, targets._replace(xyxy=everywhere, ignore=targets.ignore | True))) == 0


@pytest.mark.parametrize("kind", ["faster-rcnn", "retinanet", *COMPARED])
def test_hundreds_of_people_train_in_bf16_and_their_boxes_may_leave_the_image(kind, batch):
    detector, (images, own) = tiny(kind, clip_boxes=False), batch
    corners = torch.rand(2, 512, 2) * torch.tensor([200, 140]) - 20
    xyxy, valid = (
        torch.cat([corners, corners + torch.tensor([14, 36])], -1),
        (torch.arange(512) < 400).expand(2, -1),
    )
    with Runtime.select("cpu", "bf16").autocast():
        total_loss(
            detector.train()(images, Targets(xyxy, xyxy, valid.long(), valid & False, valid, own.seeds))
        ).backward()
    assert all(each.grad.isfinite().all() for each in detector.parameters())

    def leaves(detector):
        found = detector.detect(images, detector(images).regions)
        return ((found.xyxy < 0) | (found.xyxy > images.extent()[:, None]))[found.valid].any()

    many = detector.settings.known(
        {"candidates": 4000, "proposals": 300, "score_threshold": 0, "max_detections": 400}
    )
    assert leaves(tiny(kind, clip_boxes=False, **many)) and not leaves(tiny(kind, **many))


TRAINED_BY_WORKERS = [
    *((kind, "plain") for kind in COMPARED),
    ("crowddet", "rapt"),
    ("faster-rcnn", "det-advprop"),
]


def weights_after_training():
    settings = TrainingSettings(
        **TINY_TRAINING | {"optimizer": "sgd", "warmup_steps": 0}, steps=2, short_sides=(64, 64)
    )
    batches, weights = TrainingBatches([scenes(8, pedestrians=6)], [1], settings, 64), {}
    for kind, objective in TRAINED_BY_WORKERS:
        before = torch.nn.utils.parameters_to_vector((detector := tiny(kind)).parameters())
        list(Trainer(detector, batches, settings, FP32, objective).steps())
        weights[f"{kind}+{objective}"] = (
            torch.cat([each.flatten() for each in detector.parameters()]) - before
        )
    return weights


def test_two_workers_learn_what_one_does(tmp_path):
    program = f"""
import sys, torch; sys.path[:0] = [{str(ROOT / "tests")!r}, {str(ROOT / "tests/core")!r}]
from test_detector_contract import weights_after_training
torch.set_num_threads(1)
meeting = {(tmp_path / "meeting").as_uri()!r}
torch.distributed.init_process_group("gloo", meeting, world_size=2, rank=int(sys.argv[1]))
torch.save(weights_after_training(), sys.argv[1])
"""
    workers = [subprocess.Popen([sys.executable, "-c", program, rank], cwd=tmp_path) for rank in "01"]
    alone = weights_after_training()
    assert [worker.wait(300) for worker in workers] == [0, 0]
    for name, together in torch.load(tmp_path / "1", weights_only=True).items():
        assert (together - alone[name]).norm() < 0.02 * alone[name].norm(), name


def test_an_images_loss_does_not_depend_on_its_batch(detector, batch):
    together = detector.train()(*batch).mean_losses()["class"]
    alone = sum(detector(*labelled_batch(scenes(2), [row])).mean_losses()["class"] for row in (0, 1)) / 2
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=0)


@torch.no_grad()
def test_padding_enters_no_pooled_mean(detector, batch):
    images, _ = batch
    images.sizes[0] = torch.tensor([64, 128])
    for feature_map in detector(images).feature_maps:
        stride = 128 // feature_map.values.shape[2]
        inside = feature_map.values[0, :, : max(64 // stride, 1), : 128 // stride]
        torch.testing.assert_close(feature_map.pooled()[0], inside.mean((1, 2)), atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.08)])
def test_the_fast_copy_computes_the_same_features(detector, batch, precision, tolerance):
    runtime = Runtime.select("cpu", precision)
    with runtime.autocast():
        fast = frozen_copy(detector, runtime)(batch[0])
    assert fast.regions.regression.dtype == fast.regions.probabilities.dtype == torch.float32
    for ours, plain in zip(fast.feature_maps, detector(batch[0]).feature_maps, strict=True):
        assert (ours.pooled() - plain.pooled()).norm() < tolerance * plain.pooled().norm()


@torch.no_grad()
def test_inference_is_one_graph_of_fixed_shapes(detector, batch):
    """A host synchronisation or a data-dependent shape would break the graph."""
    frozen = frozen_copy(detector, FP32)

    def predict(images):
        return frozen.detect(images, frozen(images).regions)

    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(predict, backend="eager", fullgraph=True)(batch[0]), predict(batch[0])
    )


@pytest.mark.parametrize("kind", TRAINABLE)
def test_a_saved_detector_loads_whole_and_a_cut_one_is_refused(kind, tmp_path):
    detector, path = trainable(kind), tmp_path / "model.safetensors"
    path.write_bytes(detector_bytes(detector))
    loaded = load_detector(path)
    assert (loaded.classes, loaded.settings) == (detector.classes, detector.settings)
    torch.testing.assert_close(loaded.state_dict(), detector.state_dict(), rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors: not a readable"):
        load_detector(path)


@pytest.mark.parametrize("backbone", ["resnet50", "swin-t"])
def test_the_papers_backbones_start_from_their_imagenet_weights(backbone):
    import safetensors.torch

    from ctaod_core.detectors.backbones import build_backbone, pretrained_file

    published = safetensors.torch.load_file(pretrained_file(backbone))
    stages = build_backbone(backbone, pretrained=True)
    for name, weight in stages.body.named_parameters():
        assert torch.equal(weight, published[name.replace("layers_", "layers.")]), name
    assert [stage.shape[2:] for stage in stages(torch.zeros(1, 3, 96, 160))] == [
        (24, 40),
        (12, 20),
        (6, 10),
        (3, 5),
    ]
    stages.freeze_stages(2)
    trained = [name for name, weight in stages.body.named_parameters() if weight.requires_grad]
    assert trained[0].startswith(("layer2", "layers_1"))


@torch.no_grad()
def test_dinov2s_last_map_is_timms_own_tokens_on_a_grid_of_16_pixels():
    import timm

    from ctaod_core.detectors.backbones import build_backbone, pretrained_file

    weights = {"file": pretrained_file("dinov2-s")}
    stock = timm.create_model(
        "vit_small_patch14_dinov2", True, pretrained_cfg_overlay=weights, dynamic_img_size=True
    )
    stages, pixels = build_backbone("dinov2-s", pretrained=True).eval(), torch.randn(1, 3, 64, 96)
    tokens = stock.eval().forward_features(torch.nn.functional.interpolate(pixels, (56, 84), mode="bilinear"))
    expected = tokens[0, 1:].view(2, 2, 3, 2, 384).mean((1, 3)).permute(2, 0, 1)
    torch.testing.assert_close(stages(pixels)[-1][0], expected, atol=1e-4, rtol=1e-4)
    stages.freeze_stages(3)
    trained = [name for name, weight in stages.body.named_parameters() if weight.requires_grad]
    assert trained[0].startswith("blocks.6.")
