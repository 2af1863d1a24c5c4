"""Filming an env into a GIF or an MP4."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from rich.console import Console

from marlspec import extras
from marlspec.cli.output import cause_of, count, say
from marlspec.data.arrays import as_numbers
from marlspec.data.values import describe
from marlspec.envs.base import EnvBase

_DEFAULT_FPS = 10
_GIF_SHORTEST_MS = 20  # Browsers slow down anything faster.


class Video:
    """Frames go to a scratch file, which takes the place of `path` in `finish`.

    Raises:
        ValueError: For an unknown suffix, or a path that can't be written.
        ImportError: If the `video` extra isn't installed.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._is_gif = path, path.suffix.lower() == ".gif"
        if path.suffix.lower() not in (".gif", ".mp4"):
            raise ValueError(f"--video: expected a name that ends in .gif or .mp4, found '{path}'")
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
            raise ValueError(
                f"--video: can't write '{path}' because of '{nearest}': choose another"
            )
        self._imageio = extras.require("imageio.v2", "video")
        if not self._is_gif:
            extras.require("imageio_ffmpeg", "video")
        self._folder = TemporaryDirectory(prefix="marlspec-")
        self._scratch = Path(self._folder.name, f"video{path.suffix.lower()}")
        self._writer: Any = None
        self._frames = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._folder:
            if self._writer is not None:
                self._writer.close()

    def film(self, env: EnvBase) -> None:
        """Adds what the env renders now; for a batch, its first env."""
        frame = _frame_of(env)
        if self._writer is None:
            self._size, self._writer = frame.shape[:2], self._open(env)
        if frame.shape[:2] != self._size:
            # A video has one size, so a frame of another is scaled to the first one's.
            rows, columns = (np.arange(n) * m // n for n, m in zip(self._size, frame.shape))
            frame = frame[rows][:, columns]
        if not self._is_gif:
            # H.264 takes only even sizes.
            frame = np.pad(frame, [*((0, n % 2) for n in self._size), (0, 0)], "edge")
        self._writer.append_data(frame)
        self._frames += 1

    def finish(self, console: Console) -> None:
        writer, self._writer = self._writer, None
        writer.close()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._scratch, self._path)
        say(console, f"Filmed {count(self._frames, 'frame')} to {self._path}")

    def _open(self, env: EnvBase) -> Any:
        metadata = getattr(getattr(env, "unwrapped", env), "metadata", None) or {}
        fps = metadata.get("render_fps") or _DEFAULT_FPS
        if self._is_gif:
            duration = max(1000 / fps, _GIF_SHORTEST_MS)
            return self._imageio.get_writer(self._scratch, mode="I", duration=duration, loop=0)
        return self._imageio.get_writer(self._scratch, fps=fps, macro_block_size=2)


def _frame_of(env: EnvBase) -> np.ndarray:
    """A copy of the env's picture, as rows of RGB bytes."""
    try:
        picture = env.render()
    except NotImplementedError:
        raise _cant_render("it has no render()") from None
    except Exception as error:
        if isinstance(error, ImportError) and (explained := extras.explain(error)) is not error:
            raise explained from error
        way_out = "if it needs a display, set PYGLET_HEADLESS=true or run under xvfb-run"
        raise RuntimeError(f"the env can't render: {cause_of(error)}; {way_out}") from error
    if env.batch_size and isinstance(picture, list):
        picture = picture[0]
    frame = as_numbers(picture)
    if frame is None:
        raise _cant_render(f"render() gave {describe(picture)}")
    if frame.ndim == 2:
        frame = frame[..., None]
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
        raise _cant_render(f"render() gave shape {frame.shape}")
    if frame.dtype.kind not in "iu" or frame.min() < 0 or frame.max() > 255:
        raise _cant_render(f"render() gave {frame.dtype} from {frame.min()} to {frame.max()}")
    return np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).astype(np.uint8, order="C")


def _cant_render(cause: str) -> RuntimeError:
    return RuntimeError(
        f"the env can't render, as {cause}: --video needs render() to give bytes of shape "
        "(height, width, 3), as render_mode='rgb_array' does; or leave out --video"
    )
