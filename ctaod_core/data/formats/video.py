"""A video file without labels, as a stream of all its frames."""

from pathlib import Path

from ctaod_core.data.building import build_dataset
from ctaod_core.data.containers import VIDEO_DEMUXERS, Video
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import Tree
from ctaod_core.hashing import content_key, file_digest


@FORMATS.register("video")
class VideoFile(Format):
    rank = 6

    def locate(self, tree: Tree) -> list[Path]:
        return [file for suffix in VIDEO_DEMUXERS for file in tree.files(suffix)]

    def read(self, request: Request) -> Dataset:
        """Decodes it once, which finds any damage now and indexes the frames in their cheap order."""
        path = request.annotations
        if path.suffix.lower() not in VIDEO_DEMUXERS:
            raise ValueError(f"a video's name ends in one of: {', '.join(VIDEO_DEMUXERS)}")
        digest, rows = file_digest(path), []
        for number, frame in enumerate(Video(str(path)).decoded()):
            width, height = (
                (frame.height, frame.width) if frame.rotation % 180 else (frame.width, frame.height)
            )
            place = {"id": str(number), "path": str(path), "member": str(number)}
            rows.append({**place, "width": width, "height": height, "digest": content_key(digest, number)})
        return build_dataset(path, rows, labelled=False)
