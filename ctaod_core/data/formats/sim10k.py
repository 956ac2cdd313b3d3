"""Sim10k: VOC's layout with three classes and one list, `trainval10k`, so every split is all of it."""

from pathlib import Path

from ctaod_core.data.formats import FORMATS
from ctaod_core.data.formats.voc import Voc
from ctaod_core.data.layout import Tree


@FORMATS.register("sim10k")
class Sim10k(Voc):
    rank = 0

    def locate(self, tree: Tree) -> list[Path]:
        return super().locate(tree) if tree.files(".txt", "/ImageSets/.*trainval10k") else []

    def class_order(self, used: set[str]) -> tuple[str, ...]:
        return ("car", "motorbike", "person")
