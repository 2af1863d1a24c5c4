"""Rollouts and other data on disk, with their spec."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_tensors
from safetensors.torch import save_file
from torch import Tensor

from marlspec.data.errors import SpecError, show_dtype
from marlspec.specs.base import TensorSpec
from marlspec.storage.atomic import is_vacant, replacing
from marlspec.storage.document import Node, inside, require_format
from marlspec.storage.mapped import mapped_parts
from marlspec.storage.packing import VERSION, pack, unpack
from marlspec.storage.spec_file import parse_spec, to_json

# Everything is in one file, so that one rename replaces a save and a reader never sees a mix.
_FILE = "marlspec.safetensors"
_FORMAT = "marlspec.save"
_HEADER, _LAYOUT, _SPEC = "marlspec", "layout.json", "spec.json"


def save(path: str | os.PathLike[str], data: Any, spec: TensorSpec | None = None) -> None:
    """Writes `data`, and `spec` if given, to the folder `path`, without pickle.

    An earlier save there is replaced in one step, and stays whole if this one fails or is killed.
    Other files beside it are left alone.

    Args:
        path: A new or empty folder, or an earlier save.
        data: A tensordict, which may be lazy; a tensor or a `Ragged`; or a list of these. A lazy
            stack of like steps along `"time"` is stored as one tensordict, and loads as `batches`
            would give it.
        spec: Any spec to keep with the data. The data isn't checked against it.

    Raises:
        SpecError: For an entry that can't be stored exactly, naming its key.
        FileExistsError: If `path` is a file, or a folder that holds something else.
        OSError: If writing fails, as on a full disk.

    >>> from tempfile import TemporaryDirectory
    >>> from marlspec import CompositeSpec, DiscreteTensorSpec
    >>> spec = CompositeSpec(action=DiscreteTensorSpec(3))
    >>> with TemporaryDirectory() as folder:
    ...     save(folder, spec.one(2), spec)
    ...     data, loaded_spec = load(folder)
    >>> data["action"], loaded_spec == spec
    (tensor([1, 1]), True)
    """
    folder = Path(path).resolve()
    _require_ours(folder)
    layout, parts = pack(data)
    parts[_LAYOUT] = _as_tensor(layout)
    if spec is not None:
        parts[_SPEC] = _as_tensor(to_json(spec))
    checksums = {name: _checksum(part) for name, part in parts.items()}
    header = {"format": _FORMAT, "version": VERSION, "sha256": checksums}
    with replacing(folder, _FILE) as file:
        # safetensors makes files that only their owner can read, whatever the umask.
        file.touch()
        mode = (folder / _FILE if (folder / _FILE).exists() else file).stat().st_mode
        try:
            save_file(parts, file, {_HEADER: json.dumps(header)})
        except SafetensorError as error:
            reported = re.search(r"os error (\d+)", str(error))
            code = int(reported[1]) if reported else errno.EIO
            raise OSError(code, os.strerror(code), os.fspath(path)) from error
        file.chmod(mode)


def load(path: str | os.PathLike[str], mmap: bool = False) -> tuple[Any, TensorSpec | None]:
    """The data and the spec (`None` if none was given) that `save` wrote, both on the CPU.

    Nothing is unpickled. Without `mmap`, the result doesn't depend on the files afterwards.

    Args:
        path: The folder of a save, of any format version.
        mmap: Whether to map the file instead of reading it. Opening it and taking a minibatch then
            need memory for the minibatch only, so the file may be larger than the memory. Its
            length, layout and spec are checked, but not the checksums of the data. A write to the
            data copies the pages that it touches, and never reaches the file. A later `save` to
            `path` leaves the data as it is, but no program may change or shorten the file in place
            while the data is in use. Non-tensor data and the lengths of lists are read at once, as
            complex numbers may be.

    Raises:
        FileNotFoundError: If there is nothing at `path`.
        SpecError: If it isn't a save, is short or damaged, or has a newer format version.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     save(folder, torch.arange(5))
    ...     minibatch = load(folder, mmap=True)[0][[4, 0]]
    >>> minibatch
    tensor([4, 0])
    """
    file = Path(path) / _FILE
    if not Path(path).exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    if not file.is_file():
        raise SpecError(f"{path}: not a save: expected a folder with the file {_FILE}")
    with inside(file):
        metadata, parts = mapped_parts(file) if mmap else _read_parts(file)
        version = _checked_version(metadata, parts, checked=(_LAYOUT, _SPEC) if mmap else parts)
        spec = None
        if _SPEC in parts:
            with inside(_SPEC):
                spec = parse_spec(_as_bytes(parts[_SPEC]).tobytes(), torch.device("cpu"))
        with inside(_LAYOUT):
            layout = Node.parse(_as_bytes(parts[_LAYOUT]).tobytes())
            # No checksum covers the header, so from version 3 on the layout repeats the number.
            if (own := layout.fields().get("version")) is not None and own.value != version:
                raise own.unexpected(f"{version}, as in the header")
            return unpack(layout, parts, copy=not mmap), spec


def _require_ours(folder: Path) -> None:
    file = folder / _FILE
    if not folder.exists() or (folder.is_dir() and is_vacant(folder)):
        return
    if file.is_file():
        with file.open("rb") as opened:
            if _starts_a_save(opened.read(256)):
                return
    problem = "Won't replace what isn't a marlspec save; choose a new or empty folder"
    raise FileExistsError(errno.EEXIST, problem, str(folder))


def _starts_a_save(start: bytes) -> bool:
    """Whether a save begins so. One that was cut short, at any length, can then be replaced."""
    mark = f'\\"{_FORMAT}\\"'.encode()
    opening = b'{"__metadata__":{"marlspec":"{\\"format\\": ' + mark
    # Eight bytes give the size of the header, which is small and padded to a multiple of 8.
    size = int.from_bytes(start[:8], "little")
    return mark in start or (size % 8 == 0 and size < 2**16 and opening.startswith(start[8:]))


def _read_parts(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The file's metadata and its tensors."""
    # In one read: `safe_open` opens a file twice, and a writer may replace it in between.
    content = file.read_bytes()
    try:
        parts = load_tensors(content)
    except (SafetensorError, KeyError) as error:  # The key is a dtype that torch lacks.
        raise SpecError(f"truncated, damaged or not a safetensors file ({error})") from None
    start = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return start.get("__metadata__") or {}, parts


def _checked_version(
    metadata: dict[str, Any], parts: dict[str, Tensor], checked: Collection[str]
) -> int:
    """The header's version, if it lists just these parts and the `checked` ones are unchanged."""
    with inside("header"):
        header = Node.parse(str(metadata.get(_HEADER, "{}")))
        require_format(header, _FORMAT, VERSION)
        checksums = header["sha256"].fields()
    for name in sorted({_LAYOUT, *checksums, *parts}):
        if name not in parts:
            raise SpecError(f"part {name!r} is missing: the file was edited or damaged")
        expected = checksums.get(name)
        if expected is None or (name in checked and expected.value != _checksum(parts[name])):
            raise SpecError(f"part {name!r} fails its checksum: the file was edited or damaged")
    return header["version"].integer(1)


def _checksum(part: Tensor) -> str:
    digest = hashlib.sha256(show_dtype(part.dtype).encode())
    digest.update(_as_bytes(part).data)
    return digest.hexdigest()


def _as_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def _as_bytes(part: Tensor) -> np.ndarray:
    return part.reshape(-1).view(torch.uint8).numpy()
