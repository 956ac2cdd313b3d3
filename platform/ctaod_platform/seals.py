"""A checksum inside each stored file, where its format has room: so file and checksum appear together."""

import json
import zlib

KEY, BLANK = "seal", "ctaod-crc32:00000000"
_MARK, _DIGITS = BLANK[:-8].encode(), 8
_SUFFIXES = (".json", ".parquet", ".safetensors")


def sealed(name: str, data: bytes) -> bytes:
    """JSON and Parquet come with a blank seal from their writers."""
    if not name.endswith(_SUFFIXES):
        return data
    if name.endswith(".safetensors"):
        data = _with_blank_in_header(data)
    start, view = _place(name, data), memoryview(data)
    return b"".join([view[:start], _checksum(view, start), view[start + _DIGITS :]])


def is_intact(name: str, data: bytes) -> bool:
    if not name.endswith(_SUFFIXES):
        return True
    try:
        start = _place(name, data)
    except ValueError:
        return False
    return data[start : start + _DIGITS] == _checksum(memoryview(data), start)


def _place(name: str, data: bytes) -> int:
    """Of the digits. Parquet's metadata is at its end."""
    return (data.rindex if name.endswith(".parquet") else data.index)(_MARK) + len(_MARK)


def _checksum(data: memoryview, start: int) -> bytes:
    return b"%08x" % zlib.crc32(data[start + _DIGITS :], zlib.crc32(data[:start]))


def _with_blank_in_header(data: bytes) -> bytes:
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    metadata = {KEY: BLANK, **header.pop("__metadata__", {})}
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)  # the tensors stay aligned
    return b"".join([len(text).to_bytes(8, "little"), text, memoryview(data)[end:]])
