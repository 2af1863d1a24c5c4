"""The parts of a save as a private mapping of its file.

safetensors' own mapping won't do. It opens the file twice, and a writer may replace it in between.
And Linux refuses it for a file that is larger than the memory, since every page might be written.
"""

import ctypes
import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import Any

from torch import Tensor

from marlspec.data.errors import SpecError
from marlspec.storage.document import Node, inside
from marlspec.storage.packing import pool_dtype, tensor_over

_SIZE_BYTES = 8
"""A safetensors file starts with the size of its JSON header, which the parts follow."""
_LARGEST_HEADER = 2**20
# Python names this flag from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MAP_FAILED = ctypes.c_void_p(-1).value


def mapped_parts(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The file's metadata, and each of its parts as a flat tensor that hasn't been read."""
    content = _mapped(file)
    start = _SIZE_BYTES + int.from_bytes(content[:_SIZE_BYTES], "little")
    if start > _LARGEST_HEADER:
        raise SpecError("damaged or not a safetensors file")
    _require_length(len(content), start)
    with inside("header"):
        fields = Node.parse(bytes(content[_SIZE_BYTES:start])).fields()
        metadata = fields.pop("__metadata__", Node({})).fields()
        spans = {name: _span(field["data_offsets"]) for name, field in fields.items()}
    end = 0
    for first, last in sorted(spans.values()):
        if first != end:
            raise SpecError("its parts overlap or leave a gap: the file was edited or damaged")
        end = last
    _require_length(len(content), start + end)
    if len(content) > start + end:
        raise SpecError(f"expected {start + end:,} bytes, found {len(content):,}: it is damaged")
    parts = {}
    for name, (first, last) in spans.items():
        with inside("header"), fields[name].blamed():
            parts[name] = tensor_over(content[start + first : start + last], pool_dtype(name))
    return {name: node.value for name, node in metadata.items()}, parts


def _mapped(file: Path) -> memoryview:
    """The file's bytes. A write copies its page, and the mapping lasts as long as any view."""
    with file.open("rb") as opened:
        size = os.fstat(opened.fileno()).st_size
        _require_length(size, _SIZE_BYTES)
        if sys.platform == "win32":
            return memoryview(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY))
        # Before Python 3.13, `mmap.mmap` holds the file open, and a process may open only so many.
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        length, start = ctypes.c_size_t(size), ctypes.c_int64(0)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE
        address = libc.mmap(None, length, access, flags, opened.fileno(), start)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), os.fspath(file))
    content = (ctypes.c_ubyte * size).from_address(address)
    # Not at exit, when other code may still read the data.
    weakref.finalize(content, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(content).cast("B")


def _span(offsets: Node) -> tuple[int, int]:
    ends = [item.integer(0) for item in offsets.items()]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise offsets.unexpected("a start and an end")
    return ends[0], ends[1]


def _require_length(found: int, least: int) -> None:
    if found < least:
        raise SpecError(f"truncated: expected at least {least:,} bytes, found {found:,}")
