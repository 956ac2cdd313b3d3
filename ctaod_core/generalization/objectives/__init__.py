"""One file per training objective."""

from ctaod_core.generalization.objective import Objective
from ctaod_core.registry import Registry

OBJECTIVES: Registry[type[Objective]] = Registry("objective", __name__)
