"""The one source of truth: a folder or an `s3://` prefix of sealed files that appear whole or not at all."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.fs
import pyarrow.parquet

from ctaod_core.errors import InputError
from ctaod_platform import seals
from ctaod_platform.console import note
from ctaod_platform.failures import Lost
from ctaod_platform.filesystems import (
    data_directory,
    open_filesystem,
    patiently,
    refuse_credentials,
    replacing,
)

FORMAT_VERSION = 2
FORMAT_FILE = "format.json"  # unsealed, so that any release can read it
DAMAGED = "damaged"
_READS = 3  # S3 is asked for the size first, so an object that grows meanwhile comes cut short
_TRAINED = re.compile(r"models/\w+/(model\.safetensors|training\.json)")
_PART_OF_TRIAL = re.compile(r"(trials/\w+)/.*\.parquet")
_NEEDING_THE_PARTS = ("result.json", "pruned.json", "checkpoint.safetensors")


def parquet_bytes(table: pa.Table, *, compress: bool = True) -> bytes:
    sink = pa.BufferOutputStream()
    options = {"compression": "zstd" if compress else "none", "use_dictionary": compress}
    with pyarrow.parquet.ParquetWriter(sink, table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({seals.KEY: seals.BLANK})
    return bytes(sink.getvalue())


def parquet_table(data: bytes) -> pa.Table:
    return pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read(use_threads=False)


class Store:
    def __init__(self, location: str | None = None, *, read_only: bool = False) -> None:
        """A read-only store drops whatever is written to it. Opening fails at once; all else is patient."""
        location = location or os.environ.get("CTAOD_STORE") or str(data_directory() / "store")
        refuse_credentials(location)
        self._read_only, self._scheme = read_only, location.partition("://")[0]
        try:
            self.filesystem, self.root = open_filesystem(location)
            self.is_local = isinstance(self.filesystem, pyarrow.fs.LocalFileSystem)
            self._check_format()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{location}: cannot use this store: {error}") from None

    def _check_format(self) -> None:
        try:
            version = json.loads(self.read_once(FORMAT_FILE))["version"]
        except FileNotFoundError:
            return self.write_once(FORMAT_FILE, json.dumps({"version": FORMAT_VERSION}).encode())
        if version > FORMAT_VERSION:
            raise ValueError(f"a newer ctaod wrote it (format {version}); upgrade ctaod")
        if version < FORMAT_VERSION:
            raise ValueError(f"its format, {version}, has no checksums; name a new store")

    def path(self, name: str) -> str:
        """For `filesystem`."""
        return f"{self.root}/{name}".rstrip("/")

    def uri(self, name: str = "") -> str:
        """For people."""
        return self.path(name) if self.is_local else f"{self._scheme}://{self.path(name)}"

    def exists(self, name: str) -> bool:
        info = self._patiently(lambda: self.filesystem.get_file_info(self.path(name)))
        return bool(info.type != pyarrow.fs.FileType.NotFound)

    def names_in(self, folder: str) -> list[str]:
        return sorted(entry.base_name for entry in self._list(folder) if not entry.base_name.startswith("."))

    def files_under(self, folder: str) -> dict[str, pyarrow.fs.FileInfo]:
        """By name."""
        entries = self._list(folder, recursive=True)
        return {entry.path.removeprefix(f"{self.root}/"): entry for entry in entries if entry.is_file}

    def read(self, name: str) -> bytes:
        """Raises `Lost` for a file that is missing, and for a damaged one, which it sets aside."""
        for _ in range(_READS):
            try:
                data = self._patiently(lambda: self.read_once(name))
            except FileNotFoundError:
                self._unfinish(name)
                raise Lost(f"{self.uri(name)} is missing") from None
            if seals.is_intact(name, data):
                return data
        self.set_aside(name)
        note(f"{self.uri(name)} is damaged, and is not used")
        raise Lost(f"{self.uri(name)} is damaged")

    def read_once(self, name: str) -> bytes:
        with self.filesystem.open_input_file(self.path(name)) as file:
            return bytes(file.read())

    def write(self, name: str, data: bytes) -> None:
        data = seals.sealed(name, data)
        self._patiently(lambda: self.write_once(name, data))

    def write_once(self, name: str, data: bytes) -> None:
        if self._read_only:
            return
        if self.is_local:
            with replacing(Path(self.path(name))) as partial:
                partial.write_bytes(data)
        else:  # an object store shows an upload only once it is complete
            with self.filesystem.open_output_stream(self.path(name), compression=None) as stream:
                stream.write(data)

    def read_json(self, name: str) -> dict[str, Any]:
        return {key: value for key, value in json.loads(self.read(name)).items() if key != seals.KEY}

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        self.write(name, json.dumps({seals.KEY: seals.BLANK, **value}, allow_nan=False).encode())

    def read_table(self, name: str) -> pa.Table:
        return parquet_table(self.read(name))

    def write_table(self, name: str, table: pa.Table, *, compress: bool = True) -> None:
        self.write(name, parquet_bytes(table, compress=compress))

    def write_csv(self, name: str, table: pa.Table) -> None:
        pyarrow.csv.write_csv(table, sink := pa.BufferOutputStream())
        self.write(name, bytes(sink.getvalue()))

    def delete(self, name: str) -> None:
        self._change(lambda: self.filesystem.delete_file(self.path(name)))

    def set_aside(self, name: str) -> None:
        """Moves a damaged file to where no job finds it."""
        if _TRAINED.fullmatch(name):  # on a GPU, training it again would give other weights
            raise InputError(
                f"{self.uri(name)} is damaged; restore it from a backup, or train with another `seed`"
            )
        self._move_aside(name)
        self._unfinish(name)

    @contextmanager
    def local_file(self, name: str) -> Iterator[Path]:
        data = self.read(name)
        if self.is_local:
            yield Path(self.path(name))
            return
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / Path(name).name).write_bytes(data)
            yield path

    def _unfinish(self, lost: str) -> None:
        if trial := _PART_OF_TRIAL.fullmatch(lost):
            for name in _NEEDING_THE_PARTS:
                self._move_aside(f"{trial[1]}/{name}")

    def _move_aside(self, name: str) -> None:
        def move() -> None:
            if self.is_local:
                self.filesystem.create_dir(self.path(DAMAGED))
            self.filesystem.move(self.path(name), self.path(f"{DAMAGED}/{name.replace('/', '-')}"))

        if self.exists(name):
            self._change(move)

    def _list(self, folder: str, *, recursive: bool = False) -> list[pyarrow.fs.FileInfo]:
        selector = pyarrow.fs.FileSelector(self.path(folder), allow_not_found=True, recursive=recursive)
        return list(self._patiently(lambda: self.filesystem.get_file_info(selector)))

    def _change(self, action: Callable[[], object]) -> None:
        if not self._read_only:
            with suppress(FileNotFoundError):
                self._patiently(action)

    def _patiently[Result](self, action: Callable[[], Result]) -> Result:
        return patiently(self.uri(), action)


def if_stored[Result](read: Callable[[str], Result], name: str) -> Result | None:
    try:
        return read(name)
    except Lost:
        return None
