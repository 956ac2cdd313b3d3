"""One file per adaptation method."""

from ctaod_core.adaptation.method import Method
from ctaod_core.registry import Registry

DEFAULT_METHOD = "equalise"
METHODS: Registry[type[Method]] = Registry("method", __name__)
