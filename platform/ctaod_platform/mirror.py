"""Datasets and weights in an object store are copied to each node that reads them, before anything is timed.

A copy has its object's size and time, and is fetched again when either changes.
"""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.fs

from ctaod_core.data.dataset import Dataset
from ctaod_core.errors import InputError
from ctaod_platform.console import progress
from ctaod_platform.filesystems import (
    cache_directory,
    is_uri,
    open_filesystem,
    patiently,
    refuse_credentials,
    replacing,
)

_THREADS = 16


def _mirrors() -> Path:
    return cache_directory() / "mirrors"


def place_of(location: str) -> Path:
    """Where a path or URI lies on this node, once it is fetched."""
    if not is_uri(location):
        return Path(location).expanduser()
    refuse_credentials(location)
    scheme, _, key = location.partition("://")
    if scheme != "s3" or "?" in key or ".." in key.split("/") or key.startswith("/"):
        raise InputError(f"{location}: write it as s3://BUCKET/KEY; set AWS_ENDPOINT_URL for your own server")
    return _mirrors() / scheme / key


def location_of(path: Path) -> str:
    """The reverse of `place_of`."""
    if not path.is_relative_to(_mirrors()):
        return str(path)
    return str(path.relative_to(_mirrors())).replace("/", "://", 1)


def mirrored(location: str) -> Path:
    """An up-to-date copy of a file or a whole folder, which does not exist if the original does not."""
    place = place_of(location)
    if is_uri(location):
        scheme = location.partition("://")[0]
        wanted = {f"{scheme}://{each.path}": _version(each) for each in _objects(location) if each.is_file}
        for file in [place] if place.is_file() else [each for each in place.rglob("[!.]*") if each.is_file()]:
            if location_of(file) not in wanted:
                file.unlink(missing_ok=True)
        _fetch(wanted.items())
    return place


def exists(location: str) -> bool:
    place = place_of(location)
    return _info(location).type != pyarrow.fs.FileType.NotFound if is_uri(location) else place.exists()


def for_any_node(dataset: Dataset) -> Dataset:
    """With the URI and version of each mirrored file in place of its path."""
    if not pc.any(pc.starts_with(dataset.table["path"], str(_mirrors()))).as_py():
        return dataset

    @functools.cache
    def portable(path: str | None) -> str | None:
        location = path and location_of(Path(path))
        return f"{location}#{_local_version(Path(path))}" if path and location != path else path

    return dataset.with_columns(path=[*map(portable, dataset.table["path"].to_pylist())])


def on_this_node(dataset: Dataset) -> Dataset:
    """The reverse of `for_any_node`. It fetches just the files of these images."""
    if not pc.any(pc.match_substring(dataset.table["path"], "://")).as_py():
        return dataset
    paths = dataset.table["path"].to_pylist()
    remote = {path: path.rpartition("#")[::2] for path in paths if path and is_uri(path)}
    _fetch(remote.values())
    return dataset.with_columns(
        path=[str(place_of(remote[path][0])) if path in remote else path for path in paths]
    )


@functools.cache
def _filesystem_of(bucket: str) -> pyarrow.fs.FileSystem:
    return patiently(bucket, lambda: open_filesystem(bucket)[0])


def _opened(uri: str) -> tuple[pyarrow.fs.FileSystem, str]:
    scheme, _, key = uri.partition("://")
    return _filesystem_of(f"{scheme}://{key.partition('/')[0]}"), key.rstrip("/")


def _info(uri: str) -> pyarrow.fs.FileInfo:
    filesystem, key = _opened(uri)
    return patiently(uri, lambda: filesystem.get_file_info(key))


def _objects(uri: str) -> list[pyarrow.fs.FileInfo]:
    if (info := _info(uri)).type != pyarrow.fs.FileType.Directory:
        return [info]
    selector = pyarrow.fs.FileSelector(info.path, recursive=True)
    return list(patiently(uri, lambda: _opened(uri)[0].get_file_info(selector)))


def _version(info: pyarrow.fs.FileInfo) -> str:
    return f"{info.size}-{info.mtime_ns // 10**9}"  # a listing's times are finer than a single object's


def _local_version(path: Path) -> str:
    return f"{(status := path.stat()).st_size}-{status.st_mtime_ns // 10**9}" if path.is_file() else ""


def _fetch(files: Iterable[tuple[str, str]]) -> None:
    """URIs, each with the version that is wanted."""
    missing = [(uri, version) for uri, version in files if _local_version(place_of(uri)) != version]
    with ThreadPoolExecutor(_THREADS) as pool, progress("Fetching", len(missing), "files") as bar:
        for _ in pool.map(lambda each: patiently(each[0], lambda: _download(*each)), missing):
            bar.update()


def _download(uri: str, version: str) -> None:
    filesystem, key = _opened(uri)
    if not (info := filesystem.get_file_info(key)).is_file or _version(info) != version:
        raise InputError(f"{uri}: changed while the job ran; run it again")
    with replacing(place_of(uri)) as partial:
        with filesystem.open_input_stream(key, compression=None) as source, partial.open("wb") as target:
            while chunk := source.read(2**24):
                target.write(chunk)
        os.utime(partial, ns=(info.mtime_ns, info.mtime_ns))
