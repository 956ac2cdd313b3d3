"""Caltech Pedestrians: the original .vbb annotations, the new text ones, and the .seq videos."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ctaod_core.data.building import Record, build_dataset, from_xywh, object_record
from ctaod_core.data.containers import Seq
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import file_named, files_in, read_lines, read_matlab, reading, stem_of
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree, words

_FRAME = re.compile(r"(set\d+)_(V\d+)_I(\d+)")
_LAST_TRAINING_SET = 5
_TRAINING_STEP, _TEST_STEP = 3, 30
_REGIONS = ("people", "ignore")


@FORMATS.register("caltech")
class Caltech(Format):
    def locate(self, tree: Tree) -> list[Path]:
        videos = tree.above(tree.folders(".vbb"), lambda folder: not folder.name.startswith("set"))
        return tree.folders(".txt", starts="^% bbGt") or videos or tree.files(".seq")

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        if path.suffix.lower() == ".seq":
            video = Seq(str(path))
            frame = {"path": str(path), "width": video.width, "height": video.height}
            rows = [
                {"id": str(number), "member": str(number), **frame} for number in range(len(video.frames))
            ]
            return build_dataset(path, rows, labelled=False)

        files = [file for file in files_in(path, ".vbb", depth=1) if file.suffix.lower() == ".vbb"]
        frames = dict(pair for file in files for pair in _vbb_frames(file)) if files else _text_frames(path)
        # Where both halves lie together, the split picks one. Caltech's test sets serve as `val`.
        training = {name for name in frames if _is_training(name)}
        if request.split and 0 < len(training) < len(frames):
            frames = {
                name: each
                for name, each in frames.items()
                if (name in training) == ("train" in words(request.split))
            }

        roots = [request.images] if request.images else [path, *path.parents[:3]]
        finder = ImageFinder([root / "images" for root in roots], request.images)
        find_video = functools.cache(file_named)
        rows = [
            {"id": name, "objects": objects, **_image(name, finder, roots, find_video)}
            for name, objects in frames.items()
        ]
        others = {each["label"] for objects in frames.values() for each in objects} - {"person"}
        return build_dataset(path, rows, ["person"], ignore_classes=dict.fromkeys(sorted(others)))


def _is_training(name: str) -> bool:
    match = re.match(r"set(\d+)", name)
    return bool(match and int(match[1]) <= _LAST_TRAINING_SET)


def _image(
    name: str, finder: ImageFinder, roots: list[Path], find_video: Callable[[Path, str], Path | None]
) -> Record:
    """An extracted image, or else the frame of its video."""
    if not finder.find(name) and (match := _FRAME.fullmatch(name)):
        for root in roots:
            for folder in ("", "videos"):
                if video := find_video(root / folder / match[1], f"{match[2]}.seq"):
                    return {"path": str(video), "member": str(int(match[3]))}
    return {"path": finder.path(name)}


def _object(
    label: str, whole: Iterable[Any], occluded: bool, seen: Iterable[Any], ignore: bool = False
) -> Record:
    xyxy, visible = from_xywh(whole), from_xywh(seen)
    return object_record(
        xyxy,
        label,
        ignore=ignore,
        crowd=label in _REGIONS,
        visible=visible if occluded and any(visible) else None,
    )


def _vbb_frames(path: Path) -> Iterator[tuple[str, list[Record]]]:
    """The frames that the benchmark uses: every 30th of a test set, every third of a training set."""
    step = _TRAINING_STEP if _is_training(path.parent.name) else _TEST_STEP
    with reading(path):
        video = read_matlab(path)["A"][0, 0]
        labels = [str(label.item()) if label.size else "" for label in video["objLbl"].ravel()]
        frames = video["objLists"].ravel()
    for number in range(step - 1, len(frames), step):
        with reading(path, f"frame {number}"):
            objects = [
                _object(
                    labels[int(each["id"].item()) - 1], each["pos"].ravel(), each["occl"].any(), _seen(each)
                )
                for each in frames[number].ravel()
            ]
        yield f"{path.parent.name}_{path.stem}_I{number:05d}", objects


def _seen(entry: Any) -> Iterable[float]:
    return entry["posv"].ravel() if entry["posv"].size == 4 else (0, 0, 0, 0)


def _text_frames(folder: Path) -> dict[str, list[Record]]:
    frames: dict[str, list[Record]] = {}
    for file in files_in(folder, ".txt"):
        lines = read_lines(file)
        objects = frames[stem_of(file).removesuffix(".jpg")] = []
        with reading(file):
            if not lines or lines[0][1].split() != ["%", "bbGt", "version=3"]:
                raise ValueError("its first line is not `% bbGt version=3`")
        for record, line in lines[1:]:
            with reading(file, record):
                label, *numbers = line.split()
                values = [float(number) for number in numbers]
                if len(values) != 11:
                    raise ValueError(f"a bbGt label has 12 columns, not {len(values) + 1}")
                objects.append(
                    _object(label.lower(), values[:4], bool(values[4]), values[5:9], bool(values[9]))
                )
                if values[4] and values[5:9] == values[:4]:
                    objects[-1]["visibility"] = 0.0  # the toolbox's way to say "fully hidden"
    return frames
