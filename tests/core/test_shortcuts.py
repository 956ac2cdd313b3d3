"""Each way of saving work gives what the plain computation gives."""

import copy

import pytest
import torch
from PIL import Image

from ctaod_core.data.batching import pad_images
from ctaod_core.detectors.proposal_head import ProposalHead
from ctaod_core.detectors.sampling import assign
from ctaod_core.runtime import Runtime
from support import labelled_batch, method_for, scenes, tiny_detector, tiny_retinanet


@pytest.mark.parametrize("depth", [1, 2])
def test_the_proposal_head_at_chosen_anchors_is_the_dense_one(depth):
    torch.manual_seed(0)
    head = ProposalHead(6, depth, [16, 32, 64], [0.5, 1]).double()
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    levels = [torch.randn(2, 6, *size).double().requires_grad_() for size in ((6, 8), (3, 4), (2, 1))]
    dense = ProposalHead.forward.__wrapped__(head, levels, pad_images([Image.new("RGB", (32, 24))] * 2))
    chosen = torch.stack([torch.randperm(2 * (48 + 12 + 2)) for _ in range(2)])
    expected = [torch.cat(each, 1)[torch.arange(2)[:, None], chosen].float() for each in dense[1:]]
    found = list(head.at(levels, chosen))
    torch.testing.assert_close(found, expected)
    ours, theirs = (
        torch.autograd.grad(logits.sin().sum() + offsets.sin().sum(), [*levels, *head.parameters()])
        for logits, offsets in (found, expected)
    )
    torch.testing.assert_close(ours, theirs)


def test_the_proposal_head_learns_under_autocast():
    """Autocast caches a weight's cast, and the dense pass without gradients comes first."""
    detector = tiny_detector()
    with torch.autocast("cpu", torch.bfloat16):
        losses = detector(*labelled_batch(scenes(2), range(2))).mean_losses()
    sum(losses.values()).backward()
    assert all(parameter.grad.any() for parameter in detector.proposal_head.parameters())


def test_assigning_image_by_image_is_assigning_the_batch(monkeypatch):
    _, targets = labelled_batch(scenes(6), range(6))
    targets.valid[1], targets.valid[2, 0], targets.ignore[3, 0] = False, False, True
    torch.manual_seed(0)
    candidates = targets.xyxy[:, :4].flatten(0, 1).repeat(8, 1)[None] + torch.randn(1, 192, 4)
    arguments = candidates, torch.rand(6, 192) < 0.9, targets
    found = assign(*arguments, low=0.3, high=0.7, rescue=True)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(found, assign(*arguments, low=0.3, high=0.7, rescue=True))
    assert found.positive.any() and found.negative.any()


@pytest.mark.parametrize("share", [0.2, 0])
def test_the_backward_pass_through_used_regions_is_the_whole_one(trained, share):
    images, _ = labelled_batch(scenes(3), range(3))
    whole, sparse = copy.deepcopy(trained), copy.deepcopy(trained)
    sparse.box_head.requires_grad_(False)
    torch.manual_seed(0)
    pull = torch.randn(3, 32, 64) * (torch.rand(3, 32, 1) < share)
    pull[1] = 0
    expected, found = (
        torch.autograd.grad((features * pull).sum(), [*each.backbone.parameters()], materialize_grads=True)
        for each in (whole, sparse)
        for features in [each(images).regions.features]
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert any(gradient.any() for gradient in found) == bool(share)


@pytest.mark.parametrize("name", ["direct", "align"])
@pytest.mark.parametrize("kind", ["faster-rcnn", "retinanet"])
def test_on_a_cpu_an_images_boxes_do_not_depend_on_the_sizes_in_its_batch(trained, source, name, kind):
    detector = trained if kind == "faster-rcnn" else tiny_retinanet(score_threshold=0, candidates=400)
    method = method_for(name, detector, source)
    sizes = (190, 128), (32, 32), (100, 180), (170, 120)
    pictures = [source.image(row).resize(size) for row, size in enumerate(sizes)]
    alone = [method.predict(pad_images([picture])) for picture in pictures]
    together = method.step(pad_images(pictures)).detections
    assert together.valid[0].any()
    for slot, own in enumerate(alone):
        torch.testing.assert_close(together.scores[slot][together.valid[slot]], own.scores[own.valid])


def test_a_gpu_compiles_only_for_a_long_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    cases = [(None, 200), (None, 80_000), (True, 200), (False, 80_000)]
    assert [Runtime.select("cuda", "fp32", *case).compiles for case in cases] == [False, True, True, False]
