"""When to update (section 3.4). Schedules live on the host and never learn where a domain ends."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from ctaod_core.adaptation.gap import GapEstimator
from ctaod_core.settings import Settings, Threshold


class Decision(NamedTuple):
    update: bool
    signals: dict[str, float]


class Schedule(nn.Module):
    """Updates on every `period`-th batch, starting with the first."""

    batches: Tensor

    def __init__(self, period: int | None) -> None:
        super().__init__()
        self._period = period
        self.skips_in_advance = period != 1  # whether `may_update` is ever false
        self.register_buffer("batches", torch.tensor(0))

    def is_due(self) -> bool:
        return self._period is not None and int(self.batches) % self._period == 0

    def may_update(self) -> bool:
        """Asked before the forward pass, which needs no gradients if the answer is no."""
        return self.is_due()

    def decide(self, image_loss: Tensor) -> Decision:
        """Asked only if `may_update`."""
        return Decision(True, {})

    def advance(self) -> None:
        self.batches += 1


class PauseSettings(Settings):
    # `track` skips only the backward pass. `pause` skips the loss too, so the running means stand still.
    while_skipping: Literal["track", "pause"] = "track"


class SkipSettings(PauseSettings):
    tau1: Threshold = 1.1
    tau2: Threshold = 1.05
    gap: GapEstimator = "calibrated"
    gap_factor: PositiveFloat = 1
    loss_ema_rate: float = Field(0.01, gt=0, le=1)
    # `floored` never lets the loss's running mean under the gap: a rise within in-domain noise is no shift.
    loss_ema: Literal["floored", "from-first", "from-zero"] = "floored"
    forced_period: PositiveInt | None = None

    @model_validator(mode="after")
    def _can_resume(self) -> Self:
        if self.while_skipping == "pause" and self.forced_period is None:
            raise ValueError("while_skipping=pause would never resume; set forced_period too")
        return self


def wants_update(tau1: Any, tau2: Any, signals: Mapping[str, Any]) -> Any:
    """All that the thresholds decide. Either they or the signals may be arrays."""
    return (signals["gap_ratio"] > tau1) | (signals["rise_ratio"] > tau2) | (signals.get("forced", 0) > 0)


class OnDemand(Schedule):
    """Updates when the image loss exceeds tau1 times the in-domain gap, or tau2 times its running mean."""

    loss_mean: Tensor
    updated_last: Tensor

    def __init__(self, settings: SkipSettings, gap: float) -> None:
        super().__init__(settings.forced_period)
        self._settings = settings
        self.skips_in_advance = settings.while_skipping == "pause"
        self.gap = gap * settings.gap_factor
        self._floor = self.gap if settings.loss_ema == "floored" else 0.0
        # Called while the method's state is still that from before the batch.
        self.on_decision: Callable[[Decision], None] = lambda decision: None
        self.register_buffer("loss_mean", torch.tensor(self._floor, dtype=torch.float64))
        self.register_buffer("updated_last", torch.tensor(False))

    def may_update(self) -> bool:
        return self._settings.while_skipping == "track" or bool(self.updated_last) or self.is_due()

    def decide(self, image_loss: Tensor) -> Decision:
        settings = self._settings
        loss = float(image_loss.detach())  # the step's one wait for the device
        mean = loss if settings.loss_ema == "from-first" and self.batches == 0 else float(self.loss_mean)
        signals = {"gap_ratio": loss / self.gap, "rise_ratio": loss / (mean + 1e-7)}
        if settings.forced_period:
            signals["forced"] = self.is_due()
        self.on_decision(decision := Decision(wants_update(settings.tau1, settings.tau2, signals), signals))
        self.loss_mean.fill_(max(mean + settings.loss_ema_rate * (loss - mean), self._floor))
        self.updated_last.fill_(decision.update)
        return decision
