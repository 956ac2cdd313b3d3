"""`ctaod list KIND`."""

import argparse
from collections.abc import Callable, Collection

from ctaod_core.adaptation.methods import METHODS
from ctaod_core.data.class_maps import named_maps
from ctaod_core.data.corruptions import CORRUPTIONS
from ctaod_core.data.formats import FORMATS
from ctaod_core.data.protocols import NAMED_STREAMS
from ctaod_core.data.splits import NAMED_SPLITS, SPLIT_GROUPS
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.backbones import BACKBONES
from ctaod_core.detectors.loading import NAMED_DETECTORS
from ctaod_core.errors import unknown_name
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_platform.commands import Outcome
from ctaod_platform.jobs import JOBS


def execute(arguments: argparse.Namespace) -> Outcome:
    kinds: dict[str, Collection[str] | Callable[[], Collection[str]]] = {
        "detectors": NAMED_DETECTORS,
        "architectures": ARCHITECTURES.names,
        "backbones": BACKBONES,
        "methods": METHODS.names,
        "objectives": OBJECTIVES.names,
        "splits": [*NAMED_SPLITS, *SPLIT_GROUPS],
        "class-maps": named_maps,
        "formats": FORMATS.names,
        "streams": NAMED_STREAMS,
        "corruptions": CORRUPTIONS,
        "jobs": JOBS.names,
    }
    if arguments.kind not in kinds:
        raise unknown_name("kind", arguments.kind, kinds)
    # Only this kind's plugins are loaded, so that a broken one of another kind does no harm.
    names = kind() if callable(kind := kinds[arguments.kind]) else kind
    return Outcome(list(names), "".join(f"{name}\n" for name in names))
