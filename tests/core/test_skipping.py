import pytest
import torch

from ctaod_core.adaptation.alignment import AlignmentSettings
from ctaod_core.adaptation.gap import in_domain_gap
from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.methods.align_skip import AlignSkipSettings
from ctaod_core.adaptation.schedules import OnDemand
from ctaod_core.data.streams import Segment, corrupted_segment
from support import FP32, scenes


def decisions(losses, gap=1.0, **settings):
    schedule, updates = OnDemand(AlignSkipSettings(**settings), gap), []
    for loss in losses:
        updates.append(schedule.may_update() and schedule.decide(torch.tensor(loss)).update)
        schedule.advance()
    return updates


def updates_per_batch(name, detector, statistics, stream, batch_size=4, **settings):
    method = METHODS[name](
        detector, METHODS[name].settings_type(**settings), Context(FP32, statistics, batch_size)
    )
    return [[int(step["updated"]) for step in domain.steps] for domain in run_stream(method, stream)]


@pytest.fixture(scope="module")
def clean():
    return scenes(600)


def test_the_papers_two_criteria():
    losses = [2.0, 2.05, 2.3, 1.0, 4.5]
    assert decisions(losses, gap=4, preset="paper", tau2="inf") == [False, False, False, False, True]
    assert decisions(losses, gap=4, preset="paper", tau1="inf") == [False, False, True, False, True]


def test_by_default_a_rise_within_the_gap_is_no_shift():
    assert decisions([0.01] * 500 + [0.9, 1.2], tau1="inf") == [False] * 501 + [True]


def test_the_released_schedule_has_its_warm_up_and_its_period():
    updates = decisions([1.0] * 400, preset="released")
    assert all(updates[:303])
    assert [batch for batch in range(303, 400) if updates[batch]] == list(range(310, 400, 10))


@pytest.mark.parametrize(
    ("batch_size", "rate", "per"),
    [
        (1, 0.01, "batch"),
        (4, 0.01, "batch"),
        (16, 1 / 128, "sample"),
        (1, 1.0, "batch"),
        (4, 0.3, "batch"),
        (64, 0.002, "batch"),
    ],
)
def test_the_calibrated_gap_is_rarely_exceeded_and_not_far_too_wide(batch_size, rate, per):
    """On correlated, heavy-tailed features, with a fresh source sample in each repeat."""
    torch.manual_seed(0)
    settings, mixing = (
        AlignmentSettings(ema_rate=rate, ema_per=per),
        torch.randn(24, 24) * 0.8 ** torch.arange(24)[:, None],
    )

    def features(*shape):
        return torch.distributions.StudentT(6).sample((*shape, 24)) @ mixing

    step, ratios = rate * batch_size if per == "sample" else rate, []
    for _ in range(30):
        source = features(200)
        covariance = source.T.cov()
        precision = (covariance + covariance.max() / 30 * torch.eye(24)).inverse()
        gap, mean = in_domain_gap([source], "calibrated", settings, batch_size), source.mean(0)
        for number, batch in enumerate(features(int(3 / step) + 100, batch_size).mean(1)):
            mean = mean.lerp(batch, step)
            if number >= 3 / step:
                ratios.append(0.5 * (mean - source.mean(0)) @ precision @ (mean - source.mean(0)) / gap)
    ratios = torch.stack(ratios)
    assert (ratios > 1).float().mean() < 0.04
    assert ratios.median() > 0.1


def test_the_other_gaps_follow_their_definitions():
    torch.manual_seed(0)
    features, settings = torch.randn(400, 3) * 2 + 1, AlignmentSettings(covariance="diagonal", ridge=1e-5)
    first, second = (
        torch.distributions.Normal(half.mean(0), half.std(0)) for half in (features[::2], features[1::2])
    )
    halves = torch.distributions.kl_divergence(first, second).sum()
    opening = 0.5 * ((features[:20].mean(0) - features.mean(0)) ** 2 / features.var(0)).sum()
    assert in_domain_gap([features], "halves", settings, 4) == pytest.approx(halves.item(), rel=1e-3)
    assert in_domain_gap([features], "first-20", settings, 4) == pytest.approx(opening.item(), rel=1e-3)


@pytest.mark.parametrize(("batch_size", "settings"), [(4, {}), (1, {}), (8, {"ema_rate": 0.2})])
def test_a_clean_stream_is_skipped_and_a_strong_shift_resumes_updates(
    trained, statistics, clean, batch_size, settings
):
    stream = [Segment("clean", clean), corrupted_segment(clean.take(range(48)), "contrast")]
    calm, shifted = updates_per_batch("align-skip", trained, statistics, stream, batch_size, **settings)
    assert sum(calm) < 0.1 * len(calm)
    assert any(shifted[:5])


@pytest.mark.parametrize("preset", ["default", "released"])
def test_domain_boundaries_do_not_leak(trained, statistics, preset):
    foggy = scenes(64, weather="fog")
    halves = [Segment("a", foggy.take(range(28))), Segment("b", foggy.take(range(28, 64)))]
    settings = {"preset": preset, "tau1": "inf", "tau2": 30 if preset == "released" else 3}
    (whole,) = updates_per_batch("align-skip", trained, statistics, [Segment("all", foggy)], **settings)
    first, second = updates_per_batch("align-skip", trained, statistics, halves, **settings)
    assert first + second == whole
    assert 0 < sum(whole) < len(whole)


@pytest.mark.parametrize("while_skipping", ["track", "pause"])
def test_evenly_skip_counts_batches_across_domains(trained, statistics, while_skipping):
    stream = [Segment(name, scenes(16)) for name in "ab"]
    updates = updates_per_batch(
        "evenly-skip", trained, statistics, stream, every=3, while_skipping=while_skipping
    )
    assert updates == [[1, 0, 0, 1], [0, 0, 1, 0]]
