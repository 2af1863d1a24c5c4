"""Filming an env into a GIF or an MP4."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from tensordict import TensorDictBase

from marlspec import extras
from marlspec.data.arrays import as_numbers
from marlspec.data.values import describe
from marlspec.envs.base import EnvBase
from marlspec.envs.loop import Loop, Plan, Policy
from marlspec.storage.atomic import replacing

_DEFAULT_FPS = 10
_GIF_SHORTEST_MS = 20  # Browsers slow down anything faster.
_GIF_KEEP_FRAME, _GIF_END = 1, b";"


def record_video(
    path: str | os.PathLike[str],
    env: EnvBase,
    policy: Policy | None = None,
    *,
    max_steps: int = 1000,
    fps: float | None = None,
) -> TensorDictBase:
    """Plays one episode into a GIF or an MP4, with a frame after the reset and after each step.

    It needs the `video` extra, and an env whose `render()` gives bytes of shape
    `(height, width, 3)`, as with `render_mode="rgb_array"`. Gray and RGBA pictures are taken too,
    and one of another size is scaled to the first one's. A batch shows its first env, and stops
    when any of its envs ends. If anything fails, no file is written, and an earlier one stays.

    Args:
        path: A name that ends in `.gif` or `.mp4`. Missing folders are made.
        env: The env, which is reset first and left open.
        policy: As for `env.rollout`. By default the actions are random.
        max_steps: The most steps to take.
        fps: Frames per second; by default the raw env's `metadata["render_fps"]`, or else 10. A GIF
            has at most 50.

    Returns:
        What `env.rollout(max_steps, policy)` gives; for dynamic specs, as a lazy stack of steps.

    Raises:
        ValueError: For another suffix, a path that can't be written, or an `fps` that isn't
            positive. The env is untouched then.
        ImportError: If the `video` extra isn't installed.
        RuntimeError: If the env can't render, an MP4 finds no ffmpeg, or the encoder fails, as on
            a very large picture.

    >>> from marlspec import from_pettingzoo
    >>> with from_pettingzoo("mpe2.simple_v3", render_mode="rgb_array") as env:
    ...     with TemporaryDirectory() as folder:
    ...         record_video(f"{folder}/run.gif", env, max_steps=2).batch_size
    torch.Size([2])
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"expected a marlspec env, found {describe(env)}: see from_pettingzoo")
    plan = Plan(max_steps, restart=False, contiguous=not env.specs.is_dynamic, options=None)
    loop = Loop(env, policy, plan)
    with Video(Path(path), fps) as video:
        now = loop.start()
        video.film(env)
        recording, _ = loop.run(now, on_step=lambda _: video.film(env))
        rollout = recording.finish()
        video.finish()
    return rollout


class Video:
    """Frames go to a scratch file, which takes the place of `path` in `finish`.

    Raises:
        ValueError: For an unknown suffix, a path that can't be written, or a wrong `fps`.
        ImportError: If the `video` extra isn't installed.
        RuntimeError: For an MP4, if there is no ffmpeg.
    """

    asker = "record_video"
    """What errors say has asked for the video."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self.path, self.frames = path, 0
        suffix = path.suffix.lower()
        if suffix not in (".gif", ".mp4"):
            problem = f"expected a name that ends in .gif or .mp4, found '{path}'"
            raise ValueError(f"{self.asker}: {problem}")
        if fps is not None and not 0 < fps < math.inf:
            raise ValueError(f"{self.asker}: expected a positive number as fps, found {fps}")
        self._target = path.resolve()
        if (obstacle := _obstacle(self._target)) is not None:
            problem = f"can't write '{path}' because of '{obstacle}': choose another"
            raise ValueError(f"{self.asker}: {problem}")
        self._fps, self._is_gif = fps, suffix == ".gif"
        if self._is_gif:
            extras.require("PIL", "video")
        else:
            self._imageio = extras.require("imageio.v2", "video")
            self._ffmpeg = extras.require("imageio_ffmpeg", "video")
            self._require_ffmpeg()
        self._folder = TemporaryDirectory(prefix="marlspec-")
        self._scratch = Path(self._folder.name, f"video{suffix}")
        self._writer: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # A writer is still open only after an error, which a second one must not hide.
        with self._folder, suppress(Exception):
            if self._writer is not None:
                self._writer.close()

    def film(self, env: EnvBase) -> None:
        """Adds what the env renders now; for a batch, its first env."""
        frame, own_fps = self._frame_of(env)
        if self._writer is None:
            fps = float(self._fps or own_fps or _DEFAULT_FPS)
            self._size, self._writer = frame.shape[:2], self._open(fps)
        if frame.shape[:2] != self._size:
            # A video has one size, so a frame of another is scaled to the first one's.
            rows, columns = (np.arange(n) * m // n for n, m in zip(self._size, frame.shape))
            frame = frame[rows][:, columns]
        if not self._is_gif:
            # H.264 takes only even sizes.
            frame = np.pad(frame, [*((0, n % 2) for n in self._size), (0, 0)], "edge")
        with self._encoding():
            self._writer.append_data(frame)
        self.frames += 1

    def finish(self) -> None:
        """Puts the whole video at `path` in one step, or raises and leaves that as it was."""
        writer, self._writer = self._writer, None
        with self._encoding():
            writer.close()
            # imageio ignores the exit status of ffmpeg, so only reading the file back tells.
            if not self._is_gif:
                written, _ = self._ffmpeg.count_frames_and_secs(self._scratch)
                if written != self.frames:
                    raise OSError(f"expected {self.frames} frames in the file, found {written}")
        with replacing(self._target.parent, self._target.name) as file:
            shutil.copyfile(self._scratch, file)
            if self._target.exists():
                shutil.copymode(self._target, file)

    def cause_of(self, error: Exception) -> str:
        """What to quote of an error that the env raised."""
        return f"{type(error).__name__}: {error}"

    def cant_render(self, cause: str) -> str:
        """The message for an env that gives no picture."""
        return (
            f"the env can't render, as {cause}: {self.asker} needs render() to give bytes of shape "
            "(height, width, 3), as render_mode='rgb_array' does"
        )

    def _require_ffmpeg(self) -> None:
        with suppress(RuntimeError):  # It raises if it finds none.
            if shutil.which(self._ffmpeg.get_ffmpeg_exe()):
                return
        raise RuntimeError(
            f"{self.asker}: an MP4 needs ffmpeg, and none was found: install it, set "
            "IMAGEIO_FFMPEG_EXE to its path, or write a .gif"
        )

    def _open(self, fps: float) -> Any:
        if self._is_gif:
            return _GifWriter(self._scratch, max(1000 / fps, _GIF_SHORTEST_MS))
        return self._imageio.get_writer(self._scratch, fps=fps, macro_block_size=2)

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each encoder has errors of its own.
            height, width = self._size
            raise RuntimeError(
                f"the encoder failed on frames {width:,} pixels wide and {height:,} high, so "
                f"'{self.path}' wasn't written: are they too large, or is the disk full?"
            ) from error

    def _frame_of(self, env: EnvBase) -> tuple[np.ndarray, float | None]:
        """A copy of the env's picture, as rows of RGB bytes, and the env's frames per second."""
        try:
            picture, fps = env._first_picture()
        except NotImplementedError:
            raise RuntimeError(self.cant_render("it has no render()")) from None
        except Exception as error:
            if isinstance(error, ImportError) and (explained := extras.explain(error)) is not error:
                raise explained from error
            cause = self.cause_of(error)
            way_out = "if it needs a display, set PYGLET_HEADLESS=true or run under xvfb-run"
            raise RuntimeError(f"the env can't render: {cause}; {way_out}") from error
        if env.batch_size and isinstance(picture, list):
            picture = picture[0]
        frame = as_numbers(picture)
        if frame is None:
            raise RuntimeError(self.cant_render(f"render() gave {describe(picture)}"))
        if frame.ndim == 2:
            frame = frame[..., None]
        if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
            raise RuntimeError(self.cant_render(f"render() gave shape {frame.shape}"))
        if frame.dtype.kind not in "iu" or frame.min() < 0 or frame.max() > 255:
            found = f"{frame.dtype} from {frame.min()} to {frame.max()}"
            raise RuntimeError(self.cant_render(f"render() gave {found}"))
        rgb = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3))
        return rgb.astype(np.uint8, order="C"), fps


class _GifWriter:
    """Writes each frame as it comes. Pillow's `save`, which imageio calls, would hold them all."""

    def __init__(self, path: Path, milliseconds: float) -> None:
        self._file, self._milliseconds = path.open("wb"), milliseconds
        self._previous: np.ndarray | None = None

    def append_data(self, frame: np.ndarray) -> None:
        """After the first frame, only the rectangle that has changed is stored, or one pixel."""
        from PIL import GifImagePlugin, Image

        part, corner = frame, (0, 0)
        if self._previous is not None:
            changed = frame != self._previous
            rows, columns = (
                np.flatnonzero(changed.any(others)).tolist() or [0] for others in [(1, 2), (0, 2)]
            )
            part = frame[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            corner = columns[0], rows[0]
        image = Image.fromarray(part).quantize()
        if self._previous is None:
            header, _ = GifImagePlugin.getheader(image, info={"loop": 0})
            self._file.writelines(header)
        settings = {"duration": self._milliseconds, "include_color_table": True}
        chunks = GifImagePlugin.getdata(image, corner, disposal=_GIF_KEEP_FRAME, **settings)
        self._file.writelines(chunks)
        self._previous = frame

    def close(self) -> None:
        with self._file:
            self._file.write(_GIF_END)


def _obstacle(file: Path) -> Path | None:
    """What keeps a file from being written: the file itself, or the nearest folder on its way."""
    if file.is_dir() or (file.exists() and not os.access(file, os.W_OK)):
        return file
    nearest = next(place for place in file.parents if place.exists())
    return None if nearest.is_dir() and os.access(nearest, os.W_OK) else nearest
