"""Putting a file into a folder so that it is there whole, or the folder is as it was."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX = ".marlspec-partial-"
_STAGES = _PREFIX + "[0-9a-f]" * 16


@contextmanager
def replacing(folder: Path, name: str) -> Iterator[Path]:
    """Gives a path to write to, and makes that `folder / name` in one rename if the body succeeds.

    A new folder appears only with the file in it. No other file is touched.
    """
    is_new = not folder.exists()
    home = folder.parent if is_new else folder
    home.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(home)
    with _stage(home) as stage:
        file = stage / name
        yield file
        _flush(file)
        _flush(stage)
        if is_new:
            try:
                stage.rename(folder)
            except OSError:
                # Another save may have made the folder meanwhile. Then this one replaces it.
                if not (folder / name).is_file():
                    raise
                is_new = False
        if not is_new:
            file.replace(folder / name)
        # The file is in place, so a folder that can't be flushed is no reason to report failure.
        with suppress(OSError):
            _flush(folder.parent if is_new else folder)


def is_vacant(folder: Path) -> bool:
    """Whether `folder` holds nothing, apart from what unfinished writes left there."""
    return all(entry.match(_STAGES) for entry in folder.iterdir())


@contextmanager
def _stage(home: Path) -> Iterator[Path]:
    """A new folder in `home`, locked while it is in use and removed afterwards."""
    while True:
        stage = home / (_PREFIX + secrets.token_hex(8))
        stage.mkdir()
        with ExitStack() as held:
            held.callback(shutil.rmtree, stage, ignore_errors=True)
            with suppress(OSError):
                held.enter_context(_locked(stage, wait=True))
            # Until it was locked, another process could take it for abandoned.
            if stage.exists():
                yield stage
                return


def _remove_abandoned(home: Path) -> None:
    """The system frees a killed process's lock, which tells its stage from one in use."""
    for stage in home.glob(_STAGES):
        with suppress(OSError), _locked(stage, wait=False):
            shutil.rmtree(stage)


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    if sys.platform == "win32":
        raise OSError("folders can't be locked on Windows")
    with _opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def _flush(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    with _opened(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
