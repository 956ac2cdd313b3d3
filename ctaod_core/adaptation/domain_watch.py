"""From appearances alone: where the present domain began, and whether it differs from the source's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Appearances = NDArray[np.float64]  # (N, APPEARANCE), oldest first

WINDOW = 96  # images of a domain that are remembered
_RIDGE = 0.1  # a difference of a third in one band's power is small, however steady the source is there
_UNSEEN_VARIANCE = 5  # over the source's count of images: a few, or one scene, show little of what is usual
_RECENT = (3, 8, 16)  # so many latest images are compared with those before them
_LEAST_AGREEING = 0.8
_LEAST_BEFORE_RETURN, _LONGEST_RETURN = 24, 32  # images


class Domain(NamedTuple):
    images: Appearances
    is_new: bool
    centre: NDArray[np.float64]
    independent_images: float  # a video's frames count for little
    shift: float  # from the source, less what chance explains; 1 is as far as a typical source image lies


class DomainWatch:
    """It uses medians throughout: one grey or blank picture is no change of domain."""

    def __init__(self, source: Appearances, change_threshold: float) -> None:
        self._source, self._threshold = source, change_threshold
        self._fit(source, _RIDGE)
        self.source_images = self._independent(source)
        self._fit(source, max(_RIDGE, _UNSEEN_VARIANCE / self.source_images))

    def _fit(self, source: Appearances, ridge: float) -> None:
        covariance = np.cov(source.T) + ridge * np.eye(source.shape[1])
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        self.centre = self._median(source)
        # In this unit a typical source image lies at 1. One of a fixed camera's would lie at nearly 0.
        self._whitening /= np.sqrt(max(self._scatter(source), 1))

    def after(self, known: Appearances, new: Appearances) -> Domain:
        """`known` are the last domain's `images`."""
        images, is_new = known, False
        for appearance in new:
            images = np.vstack([images[1 - WINDOW :], appearance])
            if count := self._since_change(images) or self._since_return(images):
                images, is_new = images[-count:], True
        centre, independent = self._median(images), self._independent(images)
        chance = 3 * (1 / independent + 1 / self.source_images)
        return Domain(
            images, is_new, centre, independent, float(self._distance(centre - self.centre)) - chance
        )

    def _since_change(self, images: Appearances) -> int:
        for count in _RECENT:
            earlier, recent = images[:-count], images[-count:]
            if len(earlier) >= count:
                before, now = self._median(earlier), self._median(recent)
                scatter = max(self._scatter(earlier), 1)
                chance = scatter * (1 / self._independent(recent) + 1 / self._independent(earlier))
                agreeing = np.mean(self._distance(recent - now) < self._distance(recent - before))
                if agreeing > _LEAST_AGREEING and self._distance(now - before) > self._threshold * chance:
                    return count
        return 0

    def _since_return(self, images: Appearances) -> int:
        """Page's test, on which of the two centres each image lies nearer to.

        It knows where to look, so it finds the end of a shift that is too mild for `_since_change`.
        """
        if len(images) < _LEAST_BEFORE_RETURN:
            return 0
        earlier = images[: -min(len(images) // 3, _RECENT[-1])]
        before = self._median(earlier)

        def like_source(each: Appearances) -> NDArray[np.bool_]:
            return self._distance(each - self.centre) < self._distance(each - before)

        there, here = ((like_source(each).sum() + 1) / (len(each) + 2) for each in (self._source, earlier))
        latest_first = like_source(images[: -_LONGEST_RETURN - 1 : -1])
        log_odds = np.log(np.where(latest_first, there / here, (1 - there) / (1 - here))).cumsum()
        evidence = log_odds.max() * self._independent(images) / len(images)
        return int(log_odds.argmax()) + 1 if there > here and evidence > self._threshold else 0

    def _median(self, images: Appearances) -> NDArray[np.float64]:
        """Along uncorrelated axes. Each band's own median would make a spectrum that no image has."""
        return np.linalg.solve(self._whitening.T, np.median(images @ self._whitening, 0))

    def _independent(self, images: Appearances) -> float:
        """Unrelated images lie about 2 apart, and count fully from a quarter of that."""
        steps = self._distance(np.diff(images, axis=0))
        count = float(1 + np.minimum(2 * steps, 1).sum())
        if len(steps) < _RECENT[1] or np.median(steps) > (scatter := self._scatter(images)):
            return count
        # A video: whatever its frames have in common may be their scene's, and not the domain's.
        return min(count, 1 / max(1 - scatter, 1 / count))

    def _scatter(self, images: Appearances) -> float:
        return float(np.median(self._distance(images - self._median(images))))

    def _distance(self, differences: Appearances) -> NDArray[np.float64]:
        """Mahalanobis, squared."""
        return np.square(differences @ self._whitening).sum(-1)
