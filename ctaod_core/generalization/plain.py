"""Plain training: the detector's own losses, averaged over the images."""

from torch import Tensor, nn

from ctaod_core.data.records import Images, Targets
from ctaod_core.detectors.base import Detector


class PlainObjective(nn.Module):
    """An objective maps images and targets to named losses. The loop owns optimizer, precision and DDP."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        output = self.detector(images, targets)
        per_image = {
            name: losses.sum(1) for name, losses in output.region_losses.items()
        } | output.image_losses
        return {name: losses.mean() for name, losses in per_image.items()}
