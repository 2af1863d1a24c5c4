"""The file in which a `ParallelEnv` and its workers have the same buffers."""

import mmap
import os
import tempfile
from typing import BinaryIO

import numpy as np

from marlspec.data.buffer import Buffer, buffer_bytes
from marlspec.data.shapes import Shape
from marlspec.envs.schema import Schema


def nameless_file() -> BinaryIO:
    """A file to share, of which nothing is left however the processes end.

    It isn't in `/dev/shm`, which containers often keep small.
    """
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("marlspec"), "r+b")
    return tempfile.TemporaryFile()


def reserve(file: BinaryIO, size: int) -> None:
    """Gives the file its size, and its room now: a later lack of room would be a bus error."""
    try:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        problem = f"can't get {size:,} bytes of shared memory for the envs' data: {error.strerror}"
        raise OSError(error.errno, problem) from None


def shared_buffers(descriptor: int, schema: Schema, lead: Shape) -> tuple[Buffer, Buffer]:
    """A vector's two buffers, in a file that other processes map too."""
    raw = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(
        2, *lead, buffer_bytes(schema.layout)
    )
    return Buffer(schema.layout, lead, raw[0]), Buffer(schema.layout, lead, raw[1])
