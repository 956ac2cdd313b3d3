"""Pascal VOC XML, one file per image, as in VOC itself and in DAWN."""

from pathlib import Path
from xml.etree import ElementTree

from ctaod_core.data.building import Record, build_dataset, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import files_in, read_bytes, reading, stem_of
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree, files_of_split
from ctaod_core.data.renderings import fit_to_crops

_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


class _NoDoctype(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise ValueError("a DOCTYPE is refused, since it could define entities")


@FORMATS.register("voc")
class Voc(Format):
    rank = 3

    def locate(self, tree: Tree) -> list[Path]:
        return tree.folders(".xml", starts=r"<annotation[\s>]")

    def class_order(self, used: set[str]) -> tuple[str, ...]:
        return _CLASSES if used <= set(_CLASSES) else ()

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        folder = path if path.is_dir() else path.parent
        root = folder.parent
        # `filename` and `size` are often wrong in exports, so images are matched by the XML file's name.
        originals = ImageFinder([root / "JPEGImages", root / "images", folder, root])
        finder = ImageFinder([request.images]) if request.images else originals
        rows: list[Record] = []
        for file in files_of_split(files_in(path, ".xml"), request.split, [root / "ImageSets" / "Main"]):
            with reading(file):
                document = ElementTree.fromstring(
                    read_bytes(file), ElementTree.XMLParser(target=_NoDoctype())
                )
            objects = []
            for number, element in enumerate(document.findall("object"), start=1):
                with reading(file, f"object {number}"):
                    objects.append(_object(element))
            rows.append(
                {"id": stem_of(file), "path": finder.path(f"{stem_of(file)}.jpg"), "objects": objects}
            )
        if request.images:
            fit_to_crops(rows, originals)
        return build_dataset(
            path, rows, self.class_order({each["label"] for row in rows for each in row["objects"]})
        )


def _text(element: ElementTree.Element, path: str) -> str:
    if not (text := element.findtext(path, "").strip()):
        raise KeyError(path)
    return text


def _object(element: ElementTree.Element) -> Record:
    left, top, right, bottom = (
        float(_text(element, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    return object_record(
        (
            max(left - 1, 0),
            max(top - 1, 0),
            right,
            bottom,
        ),  # 1-based and inclusive, though exports hold zeros
        _text(element, "name"),
        ignore=element.findtext("difficult", "").strip().lower() in ("1", "true"),
    )
