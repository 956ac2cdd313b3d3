"""Our own method, without gradients: a filter gives images the source's spectrum, and the backbone's later
channels move part of the way to the source's moments. On images like the source's it is Direct-Test.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from ctaod_core.adaptation.appearance import SOURCE_APPEARANCE, AppearanceSettings, SourceAppearance
from ctaod_core.adaptation.channels import Channels
from ctaod_core.adaptation.domain_watch import WINDOW, Appearances, Domain, DomainWatch
from ctaod_core.adaptation.method import Context, Method, Step
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.spectra import APPEARANCE, COLOUR, filtered, spectra_of
from ctaod_core.data.records import Detections, Images
from ctaod_core.detectors.unpadded import unpadded
from ctaod_core.errors import InputError
from ctaod_core.settings import Threshold

_CONTRAST_BANDS = slice(1, 4)  # of luma: so coarse that noise and blur leave them alone
_MOST_CONTRAST_GAIN = 32  # an image that needs more has under eight grey levels
_PRIOR_IMAGES = 8  # after so many, the channels get half of `strength`
_REMEMBERED_IMAGES = 256


class EqualiseSettings(AppearanceSettings):
    filter: bool = True
    suppression: float = Field(1.5, ge=0)  # a band with x times the source's power is divided by x to this
    max_boost: float = Field(4, ge=1)  # of a weak band's amplitude
    tolerance: float = Field(0.5, ge=0)  # left uncorrected, in the source images' standard deviations
    strength: float = Field(0.3, ge=0, le=1)
    min_shift: float = 0.1
    change_threshold: Threshold = 9


class _Seen(NamedTuple):
    detections: Detections
    domain: Domain
    moments: Tensor | None  # (B, 2, C); None where the source model ran


def _parts(appearances: Appearances) -> Appearances:
    """(..., 1 + APPEARANCE): the contrast, each band relative to it, and the mean colour."""
    contrast = appearances[..., _CONTRAST_BANDS].mean(-1, keepdims=True)
    return np.concatenate(
        [contrast, appearances[..., : COLOUR.start] - contrast, appearances[..., COLOUR]], -1
    )


@METHODS.register("equalise")
class Equalise(Method):
    settings_type = EqualiseSettings
    statistics_kind = SOURCE_APPEARANCE
    settings: EqualiseSettings

    def build_state(self, context: Context) -> nn.Module:
        source, device = context.statistics, context.runtime.device
        if not isinstance(source, SourceAppearance):
            raise InputError("equalising needs the source's appearance; see collect_appearance")
        self._channels = Channels(self.detector.backbone, self.settings.depth, device)
        if source.moments.shape[1] != self._channels.count:
            raise InputError("this source appearance was collected with another detector or another `depth`")
        self._source_moments = source.moments.to(device)
        self._floor = self._channels.least_variances(self._source_moments)
        self._watch = DomainWatch(
            appearances := source.appearances.double().numpy(), self.settings.change_threshold
        )
        self._spread = _parts(appearances).std(0).clip(min=0.5 / self._watch.source_images)
        look = partial(unpadded, partial(self._channels.measured, self._detect), self.runtime)
        self._measure = self.accelerated(look, lambda seen: seen[0].scores[:, :10])

        self._known, self._known_count = torch.zeros(WINDOW, APPEARANCE, dtype=torch.float64), torch.tensor(0)
        self._moments, self._measured = self._source_moments.clone(), torch.zeros((), device=device)
        state = nn.Module()
        for name in ("known", "known_count", "moments", "measured"):
            state.register_buffer(name, getattr(self, f"_{name}"))
        return state

    def predict(self, images: Images) -> Detections:
        return self._look(images).detections

    @torch.no_grad()
    def step(self, images: Images) -> Step:
        detections, domain, moments = self._look(images)
        self._known_count.fill_(len(domain.images))
        self._known[: len(domain.images)] = torch.from_numpy(domain.images)
        signals = {"shift": domain.shift, "new_domain": domain.is_new, "adapting": moments is not None}
        if domain.is_new or moments is None:
            self._measured.zero_()
        if moments is None:
            return Step(detections, False, {**signals, "non_finite": False})
        finite = moments.isfinite().all()
        self._measured.add_(finite * len(moments)).clamp_(max=max(_REMEMBERED_IMAGES, len(moments)))
        mixed = self._moments.lerp(moments.mean(0), len(moments) / self._measured)
        self._moments.copy_(torch.where(finite, mixed, self._moments))
        return Step(detections, False, {**signals, "non_finite": ~finite})

    @torch.no_grad()
    def exercise(self, images: Images) -> None:
        filtered(images, spectra_of(images), torch.zeros(len(images.sizes), APPEARANCE))
        self._predict(images)
        self._measure(images)

    @torch.no_grad()
    def _look(self, images: Images) -> _Seen:
        spectra = spectra_of(images)
        appearances = torch.stack([each.appearance for each in spectra]).cpu().double().numpy()
        domain = self._watch.after(self._known[: int(self._known_count)].numpy(), appearances)
        if domain.shift < self.settings.min_shift:
            return _Seen(self._predict(images)[0], domain, None)
        if self.settings.filter:
            images = filtered(images, spectra, torch.from_numpy(self._changes(appearances, domain)))
        evidence = self._measured.clamp(max=0 if domain.is_new else domain.independent_images)
        strength = self.settings.strength * evidence / (evidence + _PRIOR_IMAGES)
        self._channels.correct(self._moments, self._source_moments, self._floor, strength)
        detections, moments = self._measure(images)[0]
        return _Seen(detections, domain, moments)

    def _changes(self, appearances: Appearances, domain: Domain) -> Appearances:
        """What takes each image's appearance towards the source's."""
        settings, spread = self.settings, self._spread
        own, shared = (_parts(each - self._watch.centre) for each in (appearances, domain.centre))
        # The domain's shift, since an image's own is partly its content; but never far from its own.
        shift = shared.clip(own - spread, own + spread)
        allowed = spread * max(settings.tolerance, domain.independent_images**-0.5)
        contrast, bands, colour = np.split(shift - shift.clip(-allowed, allowed), [1, 1 + COLOUR.start], 1)
        # Excess power is noise, which Wiener's filter would lower further than to the source's level.
        bands = np.where(
            bands > 0, settings.suppression * bands, bands.clip(min=-2 * math.log(settings.max_boost))
        )
        return -np.hstack([bands + contrast.clip(min=-2 * math.log(_MOST_CONTRAST_GAIN)), colour])
