"""One reader per annotation format."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from ctaod_core.data.dataset import Dataset
from ctaod_core.data.layout import Tree
from ctaod_core.registry import Registry


class Request(NamedTuple):
    annotations: Path  # one of the paths that `locate` gave
    images: Path | None  # overrides the folder that the format's layout implies
    split: str | None  # for formats that keep all splits in one place; None asks for everything


class Format(ABC):
    # Where a folder holds several formats, the lowest rank is taken: a dataset's own before a general one.
    rank: ClassVar[int] = 0

    @abstractmethod
    def locate(self, tree: Tree) -> list[Path]:
        """The annotation files or folders of this format, one for each split."""

    @abstractmethod
    def read(self, request: Request) -> Dataset:
        """Images may be absent. Reach the disk through `ctaod_core.data.files`, or caches will go stale."""


FORMATS: Registry[type[Format]] = Registry("format", __name__)
