"""One reader per annotation format."""

from abc import ABC, abstractmethod
from pathlib import Path

from ctaod_core.data.dataset import Dataset
from ctaod_core.registry import Registry


class Format(ABC):
    @abstractmethod
    def locate(self, path: Path) -> list[Path]:
        """The annotation files or folders of this format at or under `path`, one for each split."""

    @abstractmethod
    def read(self, annotations: Path, images: Path | None) -> Dataset:
        """`images` overrides the folder that the format's layout implies. No image is opened."""


FORMATS: Registry[type[Format]] = Registry("format", __name__)
