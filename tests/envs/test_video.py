import tracemalloc

import imageio.v2 as imageio
import numpy as np
import pytest
import torch

import marlspec as ms
from tests.cli.toy_envs import Film
from tests.data.teams import assert_same
from tests.envs.toys import Clock


def film(width=21):
    raw = Film("rgb_array")
    raw.canvas = np.zeros((2, width, 3), "uint8")
    return ms.from_pettingzoo(raw)


def push(data):
    return data.set(("agents", "action"), torch.ones(2, dtype=torch.long))


@pytest.mark.parametrize("name", ["run.gif", "new/run.mp4"])
@pytest.mark.parametrize(("max_steps", "steps"), [(2, 2), (9, 4)])
def test_the_frames_and_the_rollout(tmp_path, name, max_steps, steps):
    rollout = ms.record_video(str(tmp_path / name), film(), push, max_steps=max_steps, fps=4)
    assert_same(rollout, film().rollout(max_steps, push, return_contiguous=False))
    brightness = [np.atleast_3d(x)[..., :3].mean() for x in imageio.mimread(tmp_path / name)]
    assert brightness == pytest.approx(range(0, 50 * steps + 1, 50), abs=3)
    with imageio.get_reader(tmp_path / name) as reader:
        found = reader.get_meta_data()
    assert found["fps"] == 4 if name.endswith("mp4") else found["duration"] == 250


@pytest.mark.parametrize(("name", "width"), [("run.mp4", 17_000), ("run.gif", 70_000)])
@pytest.mark.parametrize("max_steps", [1, 4])
def test_a_failed_encoder_leaves_the_folder_as_it_was(tmp_path, name, width, max_steps):
    (earlier := tmp_path / name).write_text("an earlier video")
    for path in earlier, tmp_path / "new" / name:
        with pytest.raises(RuntimeError, match=f"encoder failed on frames {width:,} pixels wide"):
            ms.record_video(path, film(width), max_steps=max_steps)
    assert list(tmp_path.iterdir()) == [earlier]
    assert earlier.read_text() == "an earlier video"


def test_a_policy_that_raises_leaves_no_file(tmp_path):
    with pytest.raises(ZeroDivisionError):
        ms.record_video(tmp_path / "run.mp4", film(), lambda data: 1 / 0)
    assert not list(tmp_path.iterdir())


def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    (file := tmp_path / "first").touch(0o640)
    (link := tmp_path / "latest.gif").symlink_to(file)
    ms.record_video(link, film())
    assert link.is_symlink()
    assert (len(imageio.mimread(link)), file.stat().st_mode & 0o777) == (5, 0o640)


@pytest.mark.parametrize("bad", [{"fps": 0}, {"fps": float("nan")}, {"max_steps": 0}])
def test_bad_numbers(tmp_path, bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}.* found"):
        ms.record_video(tmp_path / "run.gif", film(), **bad)


def test_a_gif_stores_what_changes_and_holds_no_frames(tmp_path):
    def drawn(time):
        frame, moves = np.full((200, 300, 3), 90, "uint8"), time // 2
        frame[7 * moves : 7 * moves + 5, 11 * moves : 11 * moves + 9] = 255, 0, moves
        return frame

    raw = Clock(limits=(40,))
    raw.render = lambda: drawn(raw.t)
    env = ms.from_pettingzoo(raw)
    ms.record_video(tmp_path / "run.gif", env, max_steps=1)  # It imports what it needs.
    tracemalloc.start()
    ms.record_video(tmp_path / "run.gif", env)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    found = np.array(imageio.mimread(tmp_path / "run.gif"))[..., :3]
    assert np.array_equal(found, [drawn(time) for time in range(41)])
    assert peak < found.nbytes / 4


def test_a_vector_draws_only_its_first_env_and_at_that_envs_rate(tmp_path):
    first, second = Film("rgb_array"), Film("rgb_array")
    first.metadata, raws = {"render_fps": 25}, iter([first, second])
    envs = ms.SerialEnv(2, lambda: ms.from_pettingzoo(next(raws)))
    ms.record_video(tmp_path / "run.gif", ms.TransformedEnv(envs, ms.StepCounter()))
    assert first.canvas.any() and not second.canvas.any()
    with imageio.get_reader(tmp_path / "run.gif") as reader:
        assert reader.get_meta_data()["duration"] == 40


def test_a_missing_ffmpeg_is_called_that(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(tmp_path / "ffmpeg"))
    with pytest.raises(RuntimeError, match="needs ffmpeg.*or write a .gif"):
        ms.record_video(tmp_path / "run.mp4", film())
