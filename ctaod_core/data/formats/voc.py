"""Pascal VOC XML, one file per image, as in VOC itself and in DAWN."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ctaod_core.data.annotation_files import files_in, images_by_stem, read_bytes, reading
from ctaod_core.data.dataset import Dataset, build_dataset, object_record
from ctaod_core.data.formats import FORMATS, Format


class _NoDoctype(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise ValueError("a DOCTYPE is refused, since it could define entities")


@FORMATS.register("voc")
class Voc(Format):
    def locate(self, path: Path) -> list[Path]:
        if not path.is_dir():
            return []
        folders = [path, *sorted(path.glob("*/")), *sorted(path.glob("*/*/"))]
        return [folder for folder in folders if files_in(folder, ".xml")]

    def read(self, annotations: Path, images: Path | None) -> Dataset:
        root = annotations.parent
        folders = [images] if images else [root, root / "JPEGImages", annotations]
        # `filename` and `size` are often wrong in exports, so images are matched by the XML file's name.
        found = images_by_stem(folders)
        classes: dict[str, int] = {}
        rows = []
        for file in files_in(annotations, ".xml"):
            with reading(file):
                document = ElementTree.fromstring(
                    read_bytes(file), ElementTree.XMLParser(target=_NoDoctype())
                )
            objects = []
            for number, element in enumerate(document.findall("object"), start=1):
                with reading(file, f"object {number}"):
                    objects.append(_object(element, classes))
            image = found.get(file.stem, (images or root / "JPEGImages") / f"{file.stem}.jpg")
            rows.append({"id": file.stem, "path": str(image), "objects": objects})
        return build_dataset(str(annotations), classes, rows)


def _text(element: ElementTree.Element, path: str) -> str:
    if not (text := element.findtext(path, "").strip()):
        raise KeyError(path)
    return text


def _object(element: ElementTree.Element, classes: dict[str, int]) -> dict[str, Any]:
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
        classes.setdefault(_text(element, "name"), len(classes)),
        ignore=element.findtext("difficult", "").strip().lower() in ("1", "true"),
    )
