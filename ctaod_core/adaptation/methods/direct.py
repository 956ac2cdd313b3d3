"""Direct-Test: the source model, unchanged."""

from ctaod_core.adaptation.method import Method, Step
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.data.records import Images
from ctaod_core.settings import Settings


class DirectSettings(Settings):
    pass


@METHODS.register("direct")
class Direct(Method):
    settings_type = DirectSettings

    def step(self, images: Images) -> Step:
        return Step(self.predict(images), False, {})
