"""Each baseline against its defining equation, written naively on the detector as it was trained."""

import copy

import pytest
import torch
from torch import nn

from ctaod_core.adaptation.augmentation import strongly_augmented
from ctaod_core.adaptation.parts import Part
from ctaod_core.adaptation.trainable import TrainableSettings, make_trainable
from ctaod_core.data.batching import pad_images
from ctaod_core.data.records import Targets
from ctaod_core.detectors.backbones import build_backbone
from support import labelled_batch, method_for, scenes, tiny_detector

FOG = scenes(12, weather="fog")
BATCHES = [labelled_batch(FOG, range(start, start + 4))[0] for start in (0, 4, 8)]


def scores(detector, images):
    with torch.no_grad():
        return detector.detect(images, detector(images).regions).scores


def later_norms(detector):
    return [module for module in detector.backbone.modules() if isinstance(module, nn.BatchNorm2d)][1:]


def test_norm_mixes_in_each_batch_and_forgets_it(trained, source):
    """Padding is left out: one image is a strip."""
    images = pad_images([FOG.image(0), FOG.image(1).crop((0, 0, 64, 128)), FOG.image(2)])

    def mix(norm, given):
        maps = given[0]
        cells = [maps[0], maps[1, :, :, : maps.shape[3] // 3], maps[2]]
        cells = torch.cat([each.flatten(1) for each in cells], 1)
        norm.running_mean = (5 * norm.running_mean + 3 * cells.mean(1)) / 8
        norm.running_var = (5 * norm.running_var + 3 * cells.var(1)) / 8

    naive = copy.deepcopy(trained)
    for norm in later_norms(naive):
        norm.register_forward_pre_hook(mix)
    method = method_for("norm", trained, source, prior=5)
    method.step(BATCHES[2])
    found = method.step(images).detections.scores
    torch.testing.assert_close(found, scores(naive, images), rtol=0, atol=1e-4)
    assert (found - scores(trained, images)).abs().max() > 0.05


def test_dua_is_batch_norms_own_update_with_a_decaying_momentum(trained, source):
    naive, momentum = copy.deepcopy(trained), 0.3

    def update(norm, given):
        nn.functional.batch_norm(
            given[0], norm.running_mean, norm.running_var, training=True, momentum=momentum + 0.01
        )

    for norm in later_norms(naive):
        norm.register_forward_pre_hook(update)
    method = method_for("dua", trained, source, initial_rate=0.3, rate_decay=0.5, min_rate=0.01)
    for images in BATCHES:
        momentum *= 0.5
        torch.testing.assert_close(
            method.step(images).detections.scores, scores(naive, images), rtol=0, atol=1e-4
        )


def block_norm_outputs(detector, images):
    """(B, h, w, C) for each."""
    found = []

    def keep(norm, given, output):
        if isinstance(norm, nn.BatchNorm2d):
            found.append(output.clone().permute(0, 2, 3, 1))
        else:
            found.append(output if output.ndim == 4 else output.view_as(found[-1]))

    names = ("bn1", "bn2", "norm1", "norm2")
    modules = [
        module
        for name, module in detector.backbone.named_modules()
        if "layer" in name and name.endswith(names)
    ]
    hooks = [module.register_forward_hook(keep) for module in modules]
    detector.backbone(detector.normalised(images))
    for hook in hooks:
        hook.remove()
    return found


def sgd_step(parameters, loss, lr):
    loss.backward()
    torch.optim.SGD([each for each in parameters if each.grad is not None], lr).step()


@pytest.mark.parametrize("backbone", ["resnet-mini", "swin-mini"])
def test_actmad_descends_the_l1_distance_of_means_and_variances(backbone, source):
    naive = tiny_detector(backbone)
    method = method_for("actmad", naive, source, lr=0.01, clip_norm=None, weight_decay=0)
    with torch.no_grad():
        references = block_norm_outputs(naive, labelled_batch(source, range(16))[0])
    loss = sum(
        (own.mean(0) - reference.mean(0)).abs().mean() + (own.var(0) - reference.var(0)).abs().mean()
        for own, reference in zip(block_norm_outputs(naive, BATCHES[0]), references, strict=True)
    )
    assert float(method.step(BATCHES[0]).signals["activation_loss"]) == pytest.approx(loss.item(), rel=1e-4)
    before = nn.utils.parameters_to_vector(naive.backbone.parameters()).detach()
    sgd_step(naive.backbone.parameters(), loss, 0.01)
    ours, theirs = (
        torch.cat([p.flatten() for p in each.parameters()]) for each in (method.trained, naive.backbone)
    )
    assert (ours - theirs).norm() < 0.01 * (theirs - before).norm()


def test_actmad_centres_other_sizes_and_needs_no_variance_for_one_image(trained, source):
    image = pad_images([FOG.image(0).resize((128, 192))])  # against the source's 192 x 128
    with torch.no_grad():
        references = block_norm_outputs(trained, labelled_batch(source, range(16))[0])
        expected = 0
        for own, reference in zip(block_norm_outputs(trained, image), references, strict=True):
            margin = own.shape[1] // 6
            expected += (own[0, margin:-margin] - reference.mean(0)[:, margin:-margin]).abs().mean()
    step = method_for("actmad", trained, source).step(image)
    assert float(step.signals["activation_loss"]) == pytest.approx(float(expected), rel=1e-4)


def test_the_teacher_averages_a_student_that_learns_its_confident_boxes(trained, source):
    settings = {
        "lr": 0.01,
        "clip_norm": None,
        "weight_decay": 0,
        "teacher_decay": 0.75,
        "label_threshold": 0.6,
    }
    method, images = (
        method_for("mean-teacher", trained, source, **settings),
        labelled_batch(scenes(4), range(4))[0],
    )
    seed, student = int(method.state_dict()["next_seed"]), copy.deepcopy(trained)
    found = method.step(images).detections
    keep = found.scores > 0.6
    assert 0 < keep.sum() < found.valid.sum()
    labels = Targets(found.xyxy, found.xyxy, found.labels, keep & False, keep, seed + 2 * torch.arange(4))
    output = student(strongly_augmented(images, seed), labels)
    student.zero_grad()
    loss = sum(each.sum() for each in (*output.region_losses.values(), *output.image_losses.values())) / 4
    sgd_step(student.backbone.parameters(), loss, 0.01)
    start, learnt, teacher = (
        torch.cat([p.flatten() for p in each.backbone.parameters()])
        for each in (trained, student, method.detector)
    )
    assert (teacher - (0.75 * start + 0.25 * learnt)).norm() < 0.01 * (teacher - start).norm()


def test_augmentation_moves_nothing_and_spares_the_padding():
    images = pad_images([FOG.image(0), FOG.image(1).crop((0, 0, 64, 64))])
    correlations = []
    for seed in range(40):
        pixels = strongly_augmented(images, seed).pixels
        assert not pixels[1, :, 64:].any() and not pixels[1, :, :, 64:].any()
        assert (pixels[0] == 127).all(0).sum() >= 64
        correlations.append(
            torch.stack([pixels[0].flatten(), images.pixels[0].flatten()]).float().corrcoef()[0, 1]
        )
    assert (
        0.8 < torch.stack(correlations).median() < 1 and len({round(float(c), 3) for c in correlations}) > 15
    )


@pytest.mark.parametrize(
    ("backbone", "update", "millions"),
    [
        ("resnet50", "backbone", 23.7 - 0.21),
        ("resnet50", "norms", 0.05),
        ("swin-t", "backbone", 27.7 - 0.15),
        ("swin-t", "norms", 0.03),
    ],
)
def test_what_is_trained_has_the_size_in_table_3(backbone, update, millions):
    """The paper's whole backbones count their adaptors too."""
    model = build_backbone(backbone, pretrained=False).requires_grad_(False)
    trainable = make_trainable(model, TrainableSettings(update=update), 0)
    count = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert count == sum(each.numel() for each in trainable.parameters())
    assert count / 1e6 == pytest.approx(millions, abs=0.05 if update == "backbone" else 0.005)
    assert bool(Part.BATCH_NORMS.within(model)) == (backbone == "resnet50")
