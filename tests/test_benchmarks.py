"""The benchmarks' baseline does the same job as we do, so that their times can be compared."""

import numpy as np
import pytest
import torch

from contenders import as_predictions
from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods.align_skip import AlignSkip, AlignSkipSettings
from ctaod_core.adaptation.statistics import SourceSettings, collect_statistics
from ctaod_core.data.streams import Segment
from plain_loop import PlainLoop, Source
from stock import StockFasterRcnn, decoded
from support import FP32, scenes, tiny_detector


@pytest.mark.parametrize("backbone", ["trained", "resnet18", "swin-mini"])
def test_the_plain_loop_on_torchvision_adapts_as_we_do(backbone, trained, source):
    detector = trained if backbone == "trained" else tiny_detector(backbone)
    statistics = collect_statistics(detector, source.take(range(16)), SourceSettings(), FP32)
    ours = AlignSkip(detector, AlignSkipSettings(tau1=0), Context(FP32, statistics))
    plain = PlainLoop(StockFasterRcnn(detector, 128), Source.of(statistics), ours.schedule.gap)
    dusk = scenes(12, time_of_day="dusk")
    (domain,) = run_stream(ours, [Segment("dusk", dusk)])
    steps = [plain.step(decoded([dusk.encoded(row) for row in rows])) for rows in np.arange(12).reshape(3, 4)]

    assert [loss for _, loss in steps] == pytest.approx(
        [step["image_loss"] for step in domain.steps], rel=0.02
    )
    found = as_predictions([boxes for each, _ in steps for boxes in each])
    assert np.sort(found.score)[-20:] == pytest.approx(np.sort(domain.predictions.score)[-20:], abs=2e-3)
    moved, expected = (
        torch.cat([weight.flatten() for name, weight in adaptors.named_parameters() if name.endswith(up)])
        for adaptors, up in ((ours.trained, "up_bias"), (plain.adaptors, "3.bias"))
    )
    assert (moved - expected).norm() < 0.03 * expected.norm()
