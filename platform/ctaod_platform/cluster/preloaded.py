"""What the fork server does once, so that a trial's process is ready in milliseconds."""

import gc
import importlib

from PIL import Image

from ctaod_core.adaptation.methods import METHODS
from ctaod_core.detectors import ARCHITECTURES
from ctaod_platform.code_version import code_version

for module in ("ctaod_platform.cluster.fresh_process", "ctaod_platform.stages.split_trials", "hotcoco"):
    importlib.import_module(module)
METHODS.names()
ARCHITECTURES.names()
Image.init()
code_version()
gc.freeze()  # a collection in a trial would otherwise walk, and so copy, every page of these modules
