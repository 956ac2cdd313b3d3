"""The one source of truth: a folder or an `s3://` prefix of files that appear whole or not at all."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import pyarrow as pa
import pyarrow.csv
import pyarrow.fs
import pyarrow.parquet

from ctaod_core.errors import InputError

FORMAT_VERSION = 1
_FORMAT_FILE = "format.json"


def data_directory() -> Path:
    return platformdirs.user_data_path("ctaod", appauthor=False)


def parquet_bytes(table: pa.Table, *, compress: bool = True) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(
        table, sink, compression="zstd" if compress else "none", use_dictionary=compress
    )
    return sink.getvalue()


def parquet_table(file: pa.NativeFile) -> pa.Table:
    return pyarrow.parquet.ParquetFile(file).read(use_threads=False)


class Store:
    def __init__(self, location: str | None = None, *, read_only: bool = False) -> None:
        """A read-only store drops whatever is written to it."""
        location = location or os.environ.get("CTAOD_STORE") or str(data_directory() / "store")
        self._read_only = read_only
        try:
            if "://" not in location:
                location = Path(location).expanduser().absolute().as_uri()
            self.filesystem, root = pyarrow.fs.FileSystem.from_uri(location)
            self.root: str = root.rstrip("/")
            self.is_local = isinstance(self.filesystem, pyarrow.fs.LocalFileSystem)
            self._scheme = location.partition("://")[0]
            if not self.exists(_FORMAT_FILE):
                self.write_json(_FORMAT_FILE, {"version": FORMAT_VERSION})
            elif (version := self.read_json(_FORMAT_FILE)["version"]) > FORMAT_VERSION:
                raise ValueError(f"a newer ctaod wrote it (format {version}); upgrade ctaod")
        except (OSError, ValueError, KeyError) as error:
            shown = location.removeprefix("file://").rpartition("@")[2]  # without credentials
            raise InputError(
                f"{shown}: cannot use this store: {str(error).replace(location, shown)}"
            ) from None

    def path(self, name: str) -> str:
        """For `filesystem`."""
        return f"{self.root}/{name}".rstrip("/")

    def uri(self, name: str = "") -> str:
        """For people."""
        return self.path(name) if self.is_local else f"{self._scheme}://{self.path(name)}"

    def exists(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(self.path(name)).type != pyarrow.fs.FileType.NotFound)

    def names_in(self, folder: str) -> list[str]:
        selector = pyarrow.fs.FileSelector(self.path(folder), allow_not_found=True)
        return sorted(entry.base_name for entry in self.filesystem.get_file_info(selector))

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_file(self.path(name)) as file:
            return bytes(file.read())

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        if self._read_only:
            return
        if not self.is_local:  # an object store shows an upload only once it is complete
            with self.filesystem.open_output_stream(self.path(name), compression=None) as stream:
                stream.write(data)
            return
        target = Path(self.path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, allow_nan=False).encode())

    def read_table(self, name: str) -> pa.Table:
        with self.filesystem.open_input_file(self.path(name)) as file:
            return parquet_table(file)

    def write_table(self, name: str, table: pa.Table, *, compress: bool = True) -> None:
        self.write(name, parquet_bytes(table, compress=compress))

    def write_csv(self, name: str, table: pa.Table) -> None:
        pyarrow.csv.write_csv(table, sink := pa.BufferOutputStream())
        self.write(name, sink.getvalue())

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path(name))

    def delete_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.path(name))

    @contextmanager
    def local_file(self, name: str) -> Iterator[Path]:
        if self.is_local:
            yield Path(self.path(name))
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / Path(name).name
            path.write_bytes(self.read(name))
            yield path
