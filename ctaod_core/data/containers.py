"""Images inside other files: members of zip and HDF5 files, and frames of .seq files and videos."""

import functools
import io
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

from ctaod_core.data.files import depend_on, reading, signature, suffix_of
from ctaod_core.data.images import MAX_PIXELS
from ctaod_core.errors import InputError

MAX_IMAGE_BYTES = 2**28
_DURATION_SLACK_SECONDS = 0.5
# The demuxer is named, since FFmpeg would otherwise follow a playlist in disguise to other files or hosts.
VIDEO_DEMUXERS = {
    ".mp4": "mov",
    ".m4v": "mov",
    ".mov": "mov",
    ".avi": "avi",
    ".mkv": "matroska",
    ".webm": "matroska",
}


class _Container(Protocol):
    def read(self, member: str) -> bytes: ...


def require_image_sized(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ValueError(f"over the limit of {MAX_IMAGE_BYTES // 2**20} MiB for an encoded image")


class _Zip:
    def __init__(self, path: str) -> None:
        self._archive = zipfile.ZipFile(path)

    def read(self, member: str) -> bytes:
        entry = self._archive.getinfo(member)
        require_image_sized(entry.file_size)
        with self._archive.open(entry) as stream:
            return stream.read(entry.file_size)


class _Hdf5:
    def __init__(self, path: str) -> None:
        import h5py

        self._file = h5py.File(path, "r", locking=False)

    def read(self, member: str) -> bytes:
        import h5py

        node = self._file
        for name in member.split("/"):
            link = node.get(name, getlink=True)
            if not isinstance(link, h5py.HardLink):
                raise ValueError("no such image" if link is None else "it is a link, which is not followed")
            node = node[name]
        if node.is_virtual or node.external:
            raise ValueError("its data lies in another file, which is not followed")
        require_image_sized(node.nbytes)
        return bytes(node[()].tobytes())


class Seq:
    """Norpix's sequence file with JPEG frames, as Caltech has them. A member is a frame's number."""

    def __init__(self, path: str) -> None:
        self._path = depend_on(Path(path))
        self.frames: list[tuple[int, int]] = []  # offset and length of each JPEG
        with reading(self._path), self._path.open("rb") as file:
            header, size = file.read(1024), os.fstat(file.fileno()).st_size
            if len(header) < 1024 or header[:2] != b"\xed\xfe":
                raise ValueError("not a .seq file, or cut short in its header")
            self.width, self.height, _, _, _, encoding, count = struct.unpack_from("<7I", header, 548)
            if encoding not in (102, 201):
                raise ValueError(f"its frames are in format {encoding}, not JPEG")
            position = 1024
            for number in range(count):
                # A timestamp follows each frame, and in some files eight zero bytes.
                file.seek(position)
                ahead = file.read(14)
                skip = 8 if ahead[:8] == bytes(8) else 0
                length = int.from_bytes(ahead[skip : skip + 4], "little")
                if ahead[skip + 4 : skip + 6] != b"\xff\xd8" or not 4 < length <= size - position - skip:
                    raise ValueError(f"frame {number} of {count} is cut short or damaged")
                self.frames.append((position + skip + 4, length - 4))
                position += skip + length + 8

    def read(self, member: str) -> bytes:
        offset, length = self.frames[int(member)]
        require_image_sized(length)
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(length)


def is_video(path: str | None) -> bool:
    return suffix_of(path or "") in VIDEO_DEMUXERS


class Video:
    """A member is a frame's number. Reading in order costs one decode a frame; going back restarts."""

    def __init__(self, path: str) -> None:
        self._path = depend_on(Path(path))
        self._demuxer = VIDEO_DEMUXERS[suffix_of(path)]
        self._frames, self._next = self.decoded(), 0

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import av

        with self._path.open("rb") as file, av.open(file, "r", format=self._demuxer) as container:
            yield container

    def rate(self) -> Fraction | None:
        """Frames a second, on average."""
        with self._opened() as container:
            rate = container.streams.video[0].average_rate
            return Fraction(rate.numerator, rate.denominator).limit_denominator(1001) if rate else None

    def decoded(self) -> Iterator[Any]:
        import av

        demuxer = self._demuxer
        try:
            with self._opened() as container:
                stream = container.streams.video[0]
                stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
                frames, seconds = 0, 0.0
                for packet in container.demux():
                    if packet.size and packet.time_base:
                        end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                        seconds = max(seconds, float(end * packet.time_base))
                    if packet.stream is stream:
                        # AVI counts dropped frames too, which have a timestamp but no packet.
                        frames = (
                            (packet.dts or 0) + 1
                            if demuxer == "avi" and packet.size
                            else frames + (packet.size > 0)
                        )
                        yield from packet.decode()
                # Matroska declares no count, only a duration that its longest track fills.
                declared = (container.duration or 0) / av.time_base if demuxer == "matroska" else 0
                if frames < stream.frames or seconds < declared - _DURATION_SLACK_SECONDS:
                    raise InputError(f"{self._path}: cut short: it ends early, after {frames} frames")
        except (av.FFmpegError, IndexError, OSError) as error:
            raise InputError(f"{self._path}: cannot decode this video; is it cut short? {error}") from error

    def read(self, member: str) -> bytes:
        if int(member) < self._next:
            self._frames, self._next = self.decoded(), 0
        for frame in self._frames:
            self._next += 1
            if self._next > int(member):
                buffer = io.BytesIO()
                frame.to_image().rotate(frame.rotation, expand=True).save(buffer, "PPM")
                return buffer.getvalue()
        raise ValueError("the video has no such frame")


@functools.lru_cache(maxsize=32)
def _opened(path: str, version: str) -> tuple[_Container, threading.Lock]:
    kinds: dict[str, Any] = {".zip": _Zip, ".hdf5": _Hdf5, ".seq": Seq}
    return kinds.get(suffix_of(path), Video)(path), threading.Lock()


def read_member(path: str, member: str) -> bytes:
    with reading(Path(path), member):
        try:
            container, lock = _opened(path, signature(path))
            with lock:
                return container.read(member)
        except KeyError:
            raise ValueError("no such image") from None
        except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise ValueError(f"the archive is cut short, damaged or encrypted: {error}") from error
