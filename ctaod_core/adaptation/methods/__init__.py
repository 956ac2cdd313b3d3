"""One file per adaptation method."""

from ctaod_core.adaptation.method import Method
from ctaod_core.registry import Registry

METHODS: Registry[type[Method]] = Registry("method", __name__)
