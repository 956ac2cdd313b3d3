"""Plain training: the detector's own losses, averaged over the images."""

from ctaod_core.generalization.objective import Objective
from ctaod_core.generalization.objectives import OBJECTIVES

PLAIN = "plain"


@OBJECTIVES.register(PLAIN)
class Plain(Objective):
    pass
