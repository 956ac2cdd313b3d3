"""Without labels: whether a correction makes the detector surer of what it finds, on the same images."""

import torch
from torch import Tensor, nn

from ctaod_core.data.records import Detections

_BEST_BOXES = 10  # of an image; those after them are mostly duplicates and guesses
_HIGHEST_SCORE = 0.99  # beyond it, scores differ mostly by rounding
_LEAST_IMAGES, _TRIAL_IMAGES, _REMEMBERED_IMAGES = 16, 48, 64
_LEAST_BATCHES = 4  # however large: a domain's first batch gets only part of the correction
_CLEAR_ERRORS = 2  # a mean so many standard errors from zero ends the trial early
_SURPRISING_ERRORS = 4  # a batch so far from the mean, and on the other side of zero, starts a new trial
_CHECK_PERIOD = 16  # batches, after the trial


def certainty(detections: Detections) -> Tensor:
    """(B,) the sum of -log(1 - score) over each image's best boxes."""
    scores = torch.where(detections.valid, detections.scores, 0).float().nan_to_num()
    best = scores.topk(min(_BEST_BOXES, scores.shape[1])).values
    return -torch.log1p(-best.clamp(max=_HIGHEST_SCORE)).sum(1)


class Guard(nn.Module):
    """It compares on a domain's first images, and now and then after them, since the answer can change."""

    sums: Tensor  # of 1, the gain in certainty and its square, over the images that it remembers
    compared: Tensor  # batches since the trial began
    waited: Tensor  # batches since the last comparison

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("compared", torch.tensor(0))
        self.register_buffer("waited", torch.tensor(0))

    @property
    def gain(self) -> float:
        """For each image."""
        return float(self.sums[1] / self.sums[0].clamp(min=1))

    @property
    def objects(self) -> bool:
        return self._can_judge and self.gain < 0

    @property
    def is_due(self) -> bool:
        count = float(self.sums[0])
        is_clear = count >= _TRIAL_IMAGES or count * self.gain**2 >= _CLEAR_ERRORS**2 * self._variance
        return not (self._can_judge and is_clear) or int(self.waited) >= _CHECK_PERIOD - 1

    def compare(self, corrected: Detections, plain: Detections) -> None:
        gains = (certainty(corrected) - certainty(plain)).cpu().double()
        own = float(gains.mean())
        is_surprising = len(gains) * (own - self.gain) ** 2 > _SURPRISING_ERRORS**2 * self._variance
        if self._can_judge and is_surprising and own * self.gain < 0:
            self.forget()  # as when a video's scene changes; the checks alone would take long to outweigh it
        self.sums += torch.stack([torch.ones_like(gains), gains, gains.square()]).sum(1)
        self.sums *= (_REMEMBERED_IMAGES / self.sums[0]).clamp(max=1)
        self.compared += 1
        self.waited.zero_()

    def wait(self) -> None:
        self.waited += 1

    def forget(self) -> None:
        self.sums.zero_()
        self.compared.zero_()

    @property
    def _can_judge(self) -> bool:
        return float(self.sums[0]) >= _LEAST_IMAGES and int(self.compared) >= _LEAST_BATCHES

    @property
    def _variance(self) -> float:
        return float(self.sums[2] / self.sums[0].clamp(min=1)) - self.gain**2
