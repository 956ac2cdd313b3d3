"""The losses against the paper's equations, written naively with torch.distributions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence

from ctaod_core.adaptation.alignment import AlignmentSettings, FeatureAlignment
from ctaod_core.adaptation.methods.align import AlignSettings
from ctaod_core.adaptation.optimizer import ClippedSgd, OptimizerSettings
from ctaod_core.adaptation.statistics import (
    SourceSettings,
    SourceStatistics,
    collect_statistics,
    source_sample,
)
from ctaod_core.data.records import DetectorOutput, FeatureMap, Regions
from support import FP32, labelled_batch

CLASSES, SIZE = 4, 6


def random_statistics(counts=(50, 9, 3, 0)):
    objects = [
        torch.randn(count, SIZE) @ torch.randn(SIZE, SIZE) + label for label, count in enumerate(counts)
    ]
    return SourceStatistics(
        [torch.randn(40, width) @ torch.randn(width, width) for width in (3, 5)],
        torch.tensor(counts),
        torch.stack([own.mean(0).nan_to_num() for own in objects]),
        torch.stack([own.T.cov() if len(own) > 1 else torch.zeros(SIZE, SIZE) for own in objects]),
    )


def observe(alignment, output):
    return alignment.observe([each.pooled() for each in output.feature_maps], output.regions)


def random_output(batch=2, regions=30):
    maps = [
        FeatureMap(torch.randn(batch, width, 4, 4) + 3, torch.ones(batch, 1, 4, 4).bool()) for width in (3, 5)
    ]
    features = torch.randn(batch, regions, SIZE, requires_grad=True)
    probabilities = (2 * torch.randn(batch, regions, CLASSES + 1)).softmax(-1)
    return DetectorOutput(
        maps, Regions(None, features, probabilities, None, torch.rand(batch, regions) < 0.9), {}, {}
    )


def naive_divergence(source_mean, test_mean, covariance, settings):
    if settings.covariance == "diagonal":
        covariance = covariance.diag().diag()
    shared = (covariance + covariance.max() * settings.ridge * torch.eye(len(covariance))).double()
    return kl_divergence(
        MultivariateNormal(source_mean.double(), shared), MultivariateNormal(test_mean.double(), shared)
    )


def naive_average(mean, samples, settings):
    if settings.ema_per == "sample":
        return mean + settings.ema_rate * (samples - mean).sum(0)
    return (1 - settings.ema_rate) * mean + settings.ema_rate * samples.mean(0)


@pytest.mark.parametrize("preset", ["default", "paper", "released"])
@given(seed=st.integers(0, 10_000))
def test_losses_and_gradients_equal_the_equations_over_a_stream(preset, seed):
    torch.manual_seed(seed)
    settings, statistics = AlignSettings(preset=preset), random_statistics()
    alignment = FeatureAlignment(statistics, settings)
    image_means = [features.mean(0) for features in statistics.image_features]
    class_means, seen = list(statistics.class_means), [0] * CLASSES
    freedom = [max(int(count) - 1, 0) for count in statistics.class_counts]
    pooled = sum(n * own for n, own in zip(freedom, statistics.class_covariances, strict=True)) / sum(freedom)
    for _ in range(3):
        output = random_output()
        image_loss = 0
        for level, (features, feature_map) in enumerate(
            zip(statistics.image_features, output.feature_maps, strict=True)
        ):
            image_means[level] = naive_average(image_means[level], feature_map.values.mean((2, 3)), settings)
            image_loss += naive_divergence(features.mean(0), image_means[level], features.T.cov(), settings)

        _, features, probabilities, _, valid = output.regions
        best, label = probabilities[..., :-1].max(-1)
        accepted = valid & (best >= 0.5 if preset == "released" else probabilities[..., -1] < 0.5)
        members = [features[accepted & (label == k)] for k in range(CLASSES)]
        seen = [before + len(own) for before, own in zip(seen, members, strict=True)]
        object_loss = 0
        for k in range(CLASSES):
            if len(members[k]) and statistics.class_counts[k]:
                class_means[k] = naive_average(class_means[k].detach(), members[k], settings)
                weight = math.log(max(seen) / seen[k]) + 0.01
                weight = min(weight, 10) ** 2 if preset == "released" else weight
                prior = settings.covariance_prior
                covariance = (freedom[k] * statistics.class_covariances[k] + prior * pooled) / (
                    freedom[k] + prior
                )
                object_loss += weight * naive_divergence(
                    statistics.class_means[k], class_means[k], covariance, settings
                )

        observation = observe(alignment, output)
        ours = alignment.object_loss(alignment.object_terms(observation))
        assert alignment.image_loss(observation).item() == pytest.approx(image_loss.item(), rel=2e-3)
        assert ours.item() == pytest.approx(object_loss.item(), rel=2e-3)
        (found,), (expected,) = (torch.autograd.grad(loss, features) for loss in (ours, object_loss))
        assert (found - expected).norm() < 2e-3 * expected.norm()
        alignment.commit(observation)


def test_thousands_of_regions_never_carry_a_mean_past_its_target():
    alignment = FeatureAlignment(random_statistics(), AlignSettings(preset="released"))
    output = random_output(regions=1000)
    certain = torch.eye(CLASSES + 1)[0].expand(2, 1000, -1)
    regions = output.regions._replace(features=torch.full((2, 1000, SIZE), 5.0), probabilities=certain)
    torch.testing.assert_close(
        observe(alignment, output._replace(regions=regions)).class_means[0], torch.full((SIZE,), 5.0)
    )


@pytest.mark.parametrize(("value", "max_term"), [(torch.nan, None), (1e7, 1e5)])
def test_a_wild_batch_moves_no_running_mean(value, max_term):
    alignment = FeatureAlignment(random_statistics(), AlignmentSettings(max_term=max_term))
    before = {
        name: tensor.clone() for name, tensor in alignment.state_dict().items() if name.startswith("levels")
    }
    output = random_output()
    for feature_map in output.feature_maps:
        feature_map.values.fill_(value)
    observation = observe(alignment, output)
    alignment.commit(observation)
    assert alignment.image_loss(observation) == 0
    assert before and all(
        torch.equal(alignment.state_dict()[name], tensor) for name, tensor in before.items()
    )


def test_the_optimizer_equals_torchs_and_drops_a_bad_gradient():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    optimizer = ClippedSgd(
        ours.parameters(), OptimizerSettings(lr=0.05, scale_lr=True, weight_decay=0.1), batch_size=8
    )
    reference = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    for scale in (10, 0.01, 3, 0.1):
        inputs = torch.randn(5, 3)
        optimizer.step(scale * ours(inputs).square().mean())
        optimizer.step(ours(inputs * torch.nan).sum())
        reference.zero_grad()
        (scale * theirs(inputs).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@torch.no_grad()
def test_statistics_equal_those_of_features_taken_image_by_image(trained, source):
    sample = source.take(range(22))
    statistics = collect_statistics(trained, sample, SourceSettings(source_objects="ground-truth"), FP32)
    statistics = SourceStatistics.from_bytes(statistics.to_bytes())
    pooled, people = [], []
    for row in range(len(sample)):
        images, targets = labelled_batch(sample, [row])
        output = trained(images)
        pooled.append(output.feature_maps[2].values.mean((2, 3)))
        people.append(
            trained.object_features(images, output, targets)[0][targets.is_object() & (targets.labels == 1)]
        )
    people = torch.cat(people)
    assert statistics.class_counts[1] == len(people)
    torch.testing.assert_close(statistics.image_features[2], torch.cat(pooled), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(statistics.class_means[1], people.mean(0), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(statistics.class_covariances[1], people.T.cov(), atol=1e-2, rtol=1e-3)
    proposals = collect_statistics(trained, sample, SourceSettings(source_objects="proposals"), FP32)
    assert proposals.class_counts.sum() > 1.5 * statistics.class_counts.sum()  # several on each object


def test_the_source_sample_is_spread_unless_the_first_images_are_asked_for(source):
    def ids(order):
        return [
            int(name)
            for name in source_sample(source, SourceSettings(source_images=20, source_order=order))
            .table["id"]
            .to_pylist()
        ]

    assert ids("first") == list(range(20))
    assert len(set(ids("random"))) == 20 and max(ids("random")) > 200
