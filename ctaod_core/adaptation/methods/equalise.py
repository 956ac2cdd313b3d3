"""Our own method, without gradients: a filter gives images the source's spectrum, and the backbone's later
channels move part of the way to the source's moments. It is Direct-Test on images like the source's,
and wherever the correction makes the detector less sure.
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
from ctaod_core.adaptation.guard import Guard
from ctaod_core.adaptation.method import Context, Method, Step
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.spectra import APPEARANCE, COLOUR, WHITE, Spectrum, filtered, spectra_of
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
    guard: bool = True


class _View(NamedTuple):
    images: Images
    spectra: list[Spectrum]
    appearances: Appearances
    domain: Domain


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
        self._guard = Guard()
        state = nn.ModuleDict({"guard": self._guard})
        for name in ("known", "known_count", "moments", "measured"):
            state.register_buffer(name, getattr(self, f"_{name}"))
        return state

    @torch.no_grad()
    def predict(self, images: Images) -> Detections:
        view = self._view(images)
        return self._corrected(view)[0] if self._corrects(view.domain) else self._predict(images)[0]

    @torch.no_grad()
    def step(self, images: Images) -> Step:
        view, guard = self._view(images), self._guard
        domain, corrects, is_shifted = view.domain, self._corrects(view.domain), self._is_shifted(view.domain)
        self._known_count.fill_(len(domain.images))
        self._known[: len(domain.images)] = torch.from_numpy(domain.images)
        if domain.is_new or not is_shifted:
            self._measured.zero_()
        if domain.is_new:
            guard.forget()
        compares, finite = is_shifted and self.settings.guard and guard.is_due, torch.tensor(True)
        if corrects or compares:
            corrected, moments = self._corrected(view)
            finite = self._remember(moments)
        if compares or not corrects:
            plain = self._predict(images)[0]
        if compares and finite:
            guard.compare(corrected, plain)
        else:
            guard.wait()
        signals = {"shift": domain.shift, "new_domain": domain.is_new, "adapting": corrects}
        signals |= {"second_pass": compares, "certainty_gain": guard.gain}
        return Step(corrected if corrects else plain, False, {**signals, "non_finite": ~finite})

    @torch.no_grad()
    def exercise(self, images: Images) -> None:
        filtered(images, spectra_of(images), torch.zeros(len(images.sizes), APPEARANCE))
        self._predict(images)
        self._measure(images)

    def _view(self, images: Images) -> _View:
        spectra = spectra_of(images)
        appearances = torch.stack([each.appearance for each in spectra]).cpu().double().numpy()
        domain = self._watch.after(self._known[: int(self._known_count)].numpy(), appearances)
        return _View(images, spectra, appearances, domain)

    def _is_shifted(self, domain: Domain) -> bool:
        return domain.shift >= self.settings.min_shift

    def _corrects(self, domain: Domain) -> bool:
        return self._is_shifted(domain) and (domain.is_new or not self._guard.objects)

    def _corrected(self, view: _View) -> tuple[Detections, Tensor]:
        """With each image's moments, (B, 2, C)."""
        images, spectra, appearances, domain = view
        if self.settings.filter:
            images = filtered(images, spectra, torch.from_numpy(self._changes(appearances, domain)))
        evidence = self._measured.clamp(max=0 if domain.is_new else domain.independent_images)
        strength = self.settings.strength * evidence / (evidence + _PRIOR_IMAGES)
        self._channels.correct(self._moments, self._source_moments, self._floor, strength)
        return self._measure(images)[0]

    def _remember(self, moments: Tensor) -> Tensor:
        """Whether they are finite; otherwise nothing changes."""
        finite = moments.isfinite().all()
        self._measured.add_(finite * len(moments)).clamp_(max=max(_REMEMBERED_IMAGES, len(moments)))
        mixed = self._moments.lerp(moments.mean(0), len(moments) / self._measured)
        self._moments.copy_(torch.where(finite, mixed, self._moments))
        return finite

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
        changes = -np.hstack([bands + contrast.clip(min=-2 * math.log(_MOST_CONTRAST_GAIN)), colour])
        # Brightness moves only as far as stretching the contrast takes it: black lifted to grey is a veil.
        stretch = np.expm1(changes[:, _CONTRAST_BANDS].mean(1) / 2).clip(min=0)
        luma = appearances[:, COLOUR.start]
        changes[:, COLOUR.start] = changes[:, COLOUR.start].clip(stretch * (luma - WHITE), stretch * luma)
        return changes
