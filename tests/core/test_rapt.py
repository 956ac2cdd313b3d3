"""RAPT against the paper's equations, written as loops."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.vq import kmeans2

from ctaod_core import seeded
from ctaod_core.data.records import Targets, TrainingRegions
from ctaod_core.generalization.clustering import k_means
from ctaod_core.generalization.decorrelation import (
    DecorrelationLoss,
    DecorrelationSettings,
    fourier_features,
    learn_weights,
)
from ctaod_core.generalization.objective import Batch
from ctaod_core.generalization.objectives.rapt import Rapt, RaptSettings, visibility, visible_mean
from ctaod_core.training.settings import TrainingSettings
from support import labelled_batch, scenes, tiny_detector


def one_hot(clusters, count):
    """(1, n, K); -1 is in no cluster."""
    return (torch.tensor(clusters)[:, None] == torch.arange(count)).float()[None]


def loss_by_loops(features, clusters, logits, covariance):
    """Equations 2, 3, 4 and 7. `features` is (n, D, C)."""
    total = 0
    for cluster in set(clusters) - {-1}:
        rows = [row for row, own in enumerate(clusters) if own == cluster]
        if (size := len(rows)) == 1:
            continue
        weights = size * logits[rows].softmax(0)
        for p, q in itertools.combinations(range(features.shape[2]), 2):
            r, s = features[rows, :, p], features[rows, :, q]
            r_mean, s_mean = (
                sum(w * own for w, own in zip(weights, each, strict=True)) / size for each in (r, s)
            )
            matrix = 0
            for w, r_own, s_own in zip(weights, r, s, strict=True):
                if covariance == "printed":
                    matrix = matrix + torch.outer(w * r_own - r_mean, w * s_own - s_mean)
                else:
                    matrix = matrix + w * torch.outer(r_own - r_mean, s_own - s_mean)
            total = total + (matrix / (size - 1)).square().sum()
    return total


@pytest.mark.parametrize("covariance", ["weighted", "printed"])
@given(st.lists(st.integers(-1, 3), max_size=10), st.integers(1, 3), st.integers(0, 1000))
def test_the_fast_loss_and_its_gradient_equal_the_equations(covariance, clusters, count, seed):
    clusters, random = [0, 0, 0, *clusters], torch.Generator().manual_seed(seed)
    features = fourier_features(
        torch.randn(1, len(clusters), 4, generator=random), torch.tensor([seed]), count
    ).double()
    logits = torch.randn(len(clusters), generator=random).double().requires_grad_()
    expected = loss_by_loops(features[0], clusters, logits, covariance)
    loss, gradient = DecorrelationLoss(features, one_hot(clusters, 5).double(), covariance)(
        logits.detach()[None]
    )
    torch.testing.assert_close(loss[0], expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradient[0], torch.autograd.grad(expected, logits)[0], rtol=1e-5, atol=1e-5)


def test_the_weighted_form_is_numpys_weighted_covariance_and_the_printed_one_is_not():
    features, weights = torch.randn(1, 12, 1, 2).double() + 3, torch.rand(12).double() + 0.1
    expected = (np.cov(features[0, :, 0].T, aweights=weights, ddof=0)[0, 1] * 12 / 11) ** 2
    weighted, printed = (
        float(DecorrelationLoss(features, one_hot([0] * 12, 1).double(), form)(weights.log()[None])[0])
        for form in ("weighted", "printed")
    )
    assert weighted == pytest.approx(expected) and printed > 5 * expected


def test_fourier_features_approximate_the_gaussian_kernel():
    values = torch.tensor([0.0, 0.5, 2.0])[None, :, None].expand(4000, 3, 1)
    features = fourier_features(values, torch.arange(4000) * 7919, 5)[..., 0]
    kernel = (features @ features.mT).mean(0) / 5
    torch.testing.assert_close(kernel, (-((values[0] - values[0].T) ** 2) / 2).exp(), atol=0.03, rtol=0)


def test_the_inner_steps_are_adams():
    values, members, seeds = torch.randn(1, 40, 6), one_hot([0, 1] * 20, 2), torch.tensor([3])
    halves = values.view(20, 2, 6)
    standard = ((halves - halves.mean(0)) / halves.std(0, correction=0)).view(1, 40, 6)
    features, logits = fourier_features(standard, seeds, 5), torch.zeros(40, requires_grad=True)
    adam = torch.optim.Adam([logits], 0.05)
    for _ in range(3):
        adam.zero_grad()
        loss_by_loops(features[0], [0, 1] * 20, logits, "weighted").backward()
        adam.step()
    found = learn_weights(values, members, seeds, DecorrelationSettings(inner_steps=3)).values.view(20, 2)
    torch.testing.assert_close(found, 20 * logits.detach().view(20, 2).softmax(0), atol=2e-3, rtol=0)


@given(st.lists(st.integers(-1, 4), min_size=1, max_size=30), st.sampled_from([0, 1e-4, 1, 1e4]))
def test_weights_are_positive_bounded_and_sum_to_each_clusters_size(clusters, scale):
    members, settings = one_hot(clusters, 6), DecorrelationSettings(inner_lr=0.5, max_ratio=10)
    values = scale * torch.randn(1, len(clusters), 5, generator=torch.Generator().manual_seed(0))
    learnt = learn_weights(values, members, torch.tensor([1]), settings)
    assert learnt.loss_before.isfinite() and learnt.loss_after.isfinite()
    assert not learnt.values[members.sum(-1) == 0].any()
    for own in members[0].T.bool():
        weights = learnt.values[0, own]
        assert float(weights.sum()) == pytest.approx(len(weights), rel=1e-5)
        assert all(weights > 0)
        assert len(weights) == 0 or weights.max() <= 10.001 * weights.min()
        assert len(weights) > 2 or all(weights == 1)


@given(st.integers(0, 1000))
def test_k_means_equals_scipys_from_the_same_start(seed):
    points = torch.randn(1, 60, 3, generator=torch.Generator().manual_seed(seed)).double()
    valid, noise = torch.arange(60)[None] < 50, seeded.uniform(torch.tensor([seed]), 60)
    starts = points[0, noise[0, :50].topk(3).indices]
    labels = kmeans2(points[0, :50].numpy(), starts.numpy(), iter=5, minit="matrix")[1]
    assert torch.equal(k_means(points, valid, noise, 3, 4), one_hot([*labels, *[-1] * 10], 3).double())


def test_with_more_clusters_than_points_each_point_is_alone():
    valid = torch.tensor([[True, False, True, True], [False] * 4])
    members = k_means(torch.randn(2, 4, 3), valid, torch.rand(2, 4), 8, 3)
    assert torch.equal(members.sum(-1), valid.float()) and members.sum(1).max() == 1


def test_visibility_and_pooling_of_a_person_whose_legs_are_hidden():
    whole = torch.tensor([[[10.0, 0, 24, 70], [40, 0, 54, 70]]])
    targets = Targets(whole, whole * torch.tensor([[1, 1, 1, 3 / 7], [1, 1, 1, 1]]), *[None] * 4)
    # On the person, on its legs alone, background at the same place, and loosely on the unhidden person.
    xyxy = torch.tensor([[[10.0, 0, 24, 70], [10, 35, 24, 70], [10, 0, 24, 70], [35, -5, 60, 80]]])
    regions = TrainingRegions(
        xyxy, None, torch.tensor([[True, True, False, True]]), torch.tensor([[0, 0, 0, 1]]), None, None
    )
    visible = visibility(regions, targets, 7)
    assert visible[0].sum(-1).tolist() == [[7, 7, 7, 0, 0, 0, 0], [0] * 7, [7] * 7, [7] * 7]
    grids = torch.randn(1, 4, 7, 7, 2)
    expected = [grids[0, 0, :3].mean((0, 1)), *grids[0, 1:].mean((1, 2))]
    torch.testing.assert_close(visible_mean(grids, visible)[0], torch.stack(expected))


def revised(detector, images, targets, **settings):
    batch, output = Batch(images, targets, torch.tensor(0)), detector(images, targets)
    rapt = Rapt(detector, RaptSettings(**settings), TrainingSettings(batch_size=len(targets.seeds)))
    return output, *rapt.revised(detector, batch, output), rapt.weights(batch, output)[0]


def test_only_the_region_losses_are_weighted_and_the_signals_describe_the_weights(trained):
    plain, weighted, signals, weights = revised(trained, *labelled_batch(scenes(4), range(4)))
    assert weighted.image_losses is plain.image_losses and not weights.requires_grad
    torch.testing.assert_close(
        weighted.region_losses, {k: v * weights for k, v in plain.region_losses.items()}
    )
    own = weights[plain.regions.valid]
    torch.testing.assert_close(signals["weight_spread"], own.std(correction=0))
    torch.testing.assert_close(signals["effective_sample_size"], own.sum() ** 2 / own.square().sum())


def test_groups_of_images_are_weighed_apart(trained):
    together = revised(trained, *labelled_batch(scenes(4), range(4)), group_regions=64)[-1]
    torch.testing.assert_close(
        together[2:], revised(trained, *labelled_batch(scenes(4), [2, 3]))[-1], atol=0.02, rtol=0
    )


def test_a_batch_without_any_region_gives_no_loss_and_finite_signals():
    images, targets = labelled_batch(scenes(2), [0, 1])
    everywhere = torch.tensor([-2e3, -2e3, 2e3, 2e3]).expand_as(targets.xyxy)
    _, output, signals, _ = revised(
        tiny_detector(), images, targets._replace(xyxy=everywhere, ignore=targets.ignore | True)
    )
    assert sum(output.mean_losses().values()) == 0 and all(each.isfinite().all() for each in signals.values())


@torch.no_grad()
def test_the_defaults_decorrelate_the_roi_features_of_real_images(samples):
    from ctaod_core.data.class_maps import relabel
    from ctaod_core.data.indexing import index_dataset
    from ctaod_core.data.reading import read_dataset
    from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings
    from ctaod_core.training.batches import TrainingBatches

    torch.manual_seed(0)
    detector = FasterRcnn(FasterRcnnSettings(backbone="resnet18"), ["car", "person"], pretrained=True)
    streets = index_dataset(
        relabel(read_dataset(samples / "data/bdd100k").take(range(2)), detector.classes).dataset
    )
    signals = revised(
        detector, *TrainingBatches([streets], [1], TrainingSettings(batch_size=2), 384).batch(0)
    )[2]
    assert signals["decorrelation_after"] < 0.8 * signals["decorrelation_before"]
    assert signals["weight_spread"] > 0.05
