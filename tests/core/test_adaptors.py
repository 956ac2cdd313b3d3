import pytest
import torch

from ctaod_core.adaptation.adaptors import AdaptorSettings, attach_adaptors
from ctaod_core.detectors.backbones import build_backbone
from ctaod_core.errors import InputError


def parameter_count(backbone, **settings):
    adaptors = attach_adaptors(
        build_backbone(backbone, pretrained=False), AdaptorSettings(**settings), seed=0
    )
    return sum(parameter.numel() for parameter in adaptors.parameters())


@pytest.mark.parametrize(
    ("r", "resnet", "swin"), [(32, 211_702, 148_170), (1, 6_306_240, 4_330_752), (64, 113_403, 80_516)]
)
def test_parameter_counts_are_the_papers(r, resnet, swin):
    assert (parameter_count("resnet50", r=r), parameter_count("swin-t", r=r)) == (resnet, swin)


def test_the_shapes_in_the_papers_text_are_reachable():
    assert parameter_count("swin-t", adaptor_norm=False) == 139_338
    assert parameter_count("resnet50", resnet_adaptor="block") == pytest.approx(1.05e6, rel=0.01)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "swin-mini"])
@pytest.mark.parametrize(
    "settings", [{}, {"r": 7, "resnet_adaptor": "block", "adaptor_norm": False}, {"r": 10_000}]
)
@torch.no_grad()
def test_fresh_adaptors_change_nothing_and_each_one_can(backbone, settings):
    stages, pixels = build_backbone(backbone, pretrained=False).eval(), torch.randn(1, 3, 64, 96)
    pixels = pixels.to(memory_format=torch.channels_last)
    before = stages(pixels)
    adaptors = attach_adaptors(stages, AdaptorSettings(**settings), seed=0)
    torch.testing.assert_close(stages(pixels), before, rtol=0, atol=0)
    for adaptor in adaptors:
        adaptor.up_bias.normal_()
        assert not torch.equal(stages(pixels)[-1], before[-1])
        adaptor.up_bias.zero_()


def test_a_backbone_with_nothing_to_adapt_is_an_error():
    with pytest.raises(InputError, match=r"no timm ResNet, Swin or ViT blocks"):
        attach_adaptors(build_backbone("test_convnext", pretrained=False), AdaptorSettings(), seed=0)
