"""Detectors. Those that can be trained from a recipe register here, by their `architecture`."""

from typing import TYPE_CHECKING

from ctaod_core.registry import Registry

if TYPE_CHECKING:
    from ctaod_core.detectors.pyramid_detector import PyramidDetector

ARCHITECTURES: Registry[type["PyramidDetector"]] = Registry("architecture", __name__)
