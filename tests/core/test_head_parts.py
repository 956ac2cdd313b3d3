import os
import sys

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from ctaod_core.data.records import Targets
from ctaod_core.detectors import boxes
from ctaod_core.detectors.nms import survivors
from ctaod_core.detectors.roi_align import roi_align
from ctaod_core.detectors.sampling import Assignment, assign, draw
from support import run

seeds = st.integers(0, 10_000)


def random_boxes(*shape, span=100.0):
    corners = torch.rand(*shape, 2) * span
    return torch.cat([corners, corners + torch.rand(*shape, 2) ** 2 * span + 0.1], -1)


@given(seeds)
def test_geometry_agrees_with_torchvision(seed):
    torch.manual_seed(seed)
    first, second = random_boxes(6), random_boxes(9)
    torch.testing.assert_close(boxes.iou(first, second), torchvision.ops.box_iou(first, second))
    torch.testing.assert_close(
        boxes.generalized_iou(first[:, None], second), torchvision.ops.generalized_box_iou(first, second)
    )
    near = first + torch.rand(6, 1)
    torch.testing.assert_close(
        boxes.decode(boxes.encode(near, first, (10, 5)), first, (10, 5)), near, atol=1e-3, rtol=0
    )


@given(seeds, st.sampled_from([0.3, 0.5, 0.7]), st.booleans())
def test_nms_agrees_with_the_greedy_definition(seed, threshold, has_sets):
    torch.manual_seed(seed)
    candidates, groups, valid = (
        random_boxes(2, 40, span=20),
        torch.randint(3, (2, 40)),
        torch.rand(2, 40) < 0.8,
    )
    sets = torch.randint(4, (2, 40)) if has_sets else None
    for row, keep in enumerate(survivors(candidates, groups, valid, threshold, sets)):
        overlap, kept = torchvision.ops.box_iou(candidates[row], candidates[row]), []
        for index in valid[row].nonzero()[:, 0].tolist():
            if not any(
                overlap[index, other] > threshold and groups[row, index] == groups[row, other]
                for other in kept
                if not has_sets or sets[row, index] != sets[row, other]
            ):
                kept.append(index)
        assert keep.nonzero()[:, 0].tolist() == kept


def test_the_gpu_nms_kernel_agrees_under_tritons_interpreter():
    pytest.importorskip("triton")
    program = "from ctaod_core.detectors.nms import kernel_agrees; print(kernel_agrees('cpu'))"
    assert (
        run([sys.executable, "-c", program], {**os.environ, "TRITON_INTERPRET": "1"}).stdout.strip() == "True"
    )


def test_the_gpu_nms_kernel_compiles_for_a_gpu(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from ctaod_core.kernels.nms import suppress

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = {
        "boxes": "*fp32",
        "groups": "*i32",
        "sets": "*i32",
        "flags": "*i32",
        "threshold": "fp32",
        "count": "constexpr",
        "block": "constexpr",
    }
    source = triton.compiler.ASTSource(suppress, signature, {"count": 1000, "block": 1024})
    assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"]


@given(seeds)
def test_roi_align_and_its_gradient_agree_with_torchvision(seed):
    torch.manual_seed(seed)
    levels = [torch.randn(2, 3, 64 >> level, 96 >> level, requires_grad=True) for level in range(4)]
    regions = random_boxes(2, 12, span=330) - 20  # tiny, huge, and partly outside
    pooler = torchvision.ops.MultiScaleRoIAlign(list("abcd"), 7, 2, canonical_scale=100)
    theirs = pooler(dict(zip("abcd", levels, strict=True)), list(regions), [(256, 384)] * 2)
    ours = roi_align(levels, regions, 100).flatten(0, 1).permute(0, 3, 1, 2)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    upstream = torch.randn_like(ours)
    gradients = [
        torch.autograd.grad(each, levels, upstream, materialize_grads=True) for each in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def adaptively_pooled(levels, regions):
    """torchvision's aligned RoIAlign, box by box on the level that the FPN paper gives it."""
    pooled = []
    for image, own in enumerate(regions):
        for box in own:
            level = int((4 + (torchvision.ops.box_area(box[None]).sqrt() / 224).log2()).floor().clamp(2, 5))
            cells = levels[level - 2][image, None]
            pooled.append(torchvision.ops.roi_align(cells, [box[None]], 7, 2**-level, 0, aligned=True))
    return torch.cat(pooled)


@given(seeds)
def test_aligned_roi_align_and_its_gradient_agree_with_torchvision(seed):
    torch.manual_seed(seed)
    levels = [torch.randn(2, 2, 200 >> level, 336 >> level, requires_grad=True) for level in range(4)]
    size, stretch = 2 ** (2 + 8 * torch.rand(2, 30, 1)), 5.5 ** (torch.rand(2, 30, 1) - 0.5)
    limit = torch.tensor([1333, 800])
    sides = torch.minimum(size * torch.cat([stretch, 1 / stretch], -1), limit)
    corners = torch.rand(2, 30, 2) * (limit - sides + 80) - 40  # some are partly outside
    regions = torch.cat([corners, corners + sides], -1)
    theirs = adaptively_pooled(levels, regions)
    ours = roi_align(levels, regions, 224, aligned=True).flatten(0, 1).permute(0, 3, 1, 2)
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    upstream = torch.randn_like(ours)
    gradients = [
        torch.autograd.grad(each, levels, upstream, materialize_grads=True) for each in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def test_aligned_roi_align_spans_boxes_that_want_more_samples_than_it_has():
    """Where each cell holds its own coordinates, a bin's value is the centre of what it reads."""
    grids = [torch.meshgrid(*[torch.arange(512.0 / 2**level)] * 2, indexing="ij") for level in range(4)]
    levels = [torch.stack(grid)[None] for grid in grids]
    regions = torch.tensor([[[9.0, 50, 1333, 58], [70, 20, 102, 380], [30, 40, 2000, 1900]]])
    ours = roi_align(levels, regions, 224, aligned=True)[0].permute(0, 3, 1, 2)
    torch.testing.assert_close(ours, adaptively_pooled(levels, regions), atol=0.2, rtol=0)


def test_candidates_in_an_ignore_region_are_neither_object_nor_background():
    truth = torch.tensor([[[0.0, 0, 10, 10], [50, 50, 100, 100]]])
    flags = torch.tensor([[False, True]])
    targets = Targets(
        truth, truth, torch.zeros(1, 2).long(), flags, torch.ones_like(flags), torch.tensor([0])
    )
    candidates = torch.tensor([[[0.0, 0, 10, 9], [60, 60, 70, 70], [50, 50, 100, 100], [20, 20, 55, 55]]])
    found = assign(candidates, torch.ones(1, 4).bool(), targets, low=0.5, high=0.5)
    assert found.positive[0].tolist() == [True, False, False, False]
    assert found.negative[0].tolist() == [False, False, False, True]


def test_sampling_fills_its_quota_and_favours_no_candidate():
    images, position = 2000, torch.arange(200)
    assignment = Assignment(None, (position < 40).expand(images, -1), (position >= 100).expand(images, -1))
    sample = draw(assignment, torch.arange(images), 32, positive_share=0.25)
    assert sample.valid.all() and (sample.positive.sum(1) == 8).all()
    share = sample.chosen.flatten().bincount(minlength=200) / images
    assert share[40:100].sum() == 0
    assert (share[:40] - 8 / 40).abs().max() < 0.04 and (share[100:] - 24 / 100).abs().max() < 0.04
