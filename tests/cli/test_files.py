"""`inspect` on spec files and saves, and `rollout --video`."""

import math
import re
import sys

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import marlspec as ms
from tests.cli.running import HERE, rows, run

V1 = HERE.parent / "storage" / "samples" / "v1"


def inspected(path, data):
    ms.save(path, data)
    return rows(run("inspect", path).stdout)


def test_a_turn_based_save_counts_each_agents_moves(tmp_path):
    env = ms.from_pettingzoo("classic/tictactoe-v3")
    env.set_seed(0)
    data = env.rollout(20)
    table = inspected(tmp_path, data)
    first, second = data["next", "agents", "reward"].sum(0).flatten().tolist()
    assert table[1] == ["agents", "0", str((len(data) + 1) // 2), f"{first:.3f}"]
    assert table[2] == ["agents", "1", str(len(data) // 2), f"{second:.3f}"]
    assert run("inspect", tmp_path / "marlspec.safetensors") == run("inspect", tmp_path)


def test_ranges_span_all_agents_and_leave_out_nans(tmp_path):
    scout = TensorDict({"[b]x": torch.tensor([math.nan, -3.5]), "lost": [math.nan] * 2}, [2])
    tank = TensorDict({"[b]x": torch.tensor([[math.inf, math.nan], [0, 1]])}, [2])
    tank["reward"] = torch.tensor([[1.0, 10], [2, 20]])
    table = inspected(tmp_path, TensorDict({"[/team]": lazy_stack([scout, tank], 1)}, [2]))
    assert table[1:3] == [["[/team]", "0", "2", ""], ["[/team]", "1", "2", "3.000, 30.000"]]
    assert ["[/team].[b]x", "float32", "-3.5", "inf", "2"] in table
    assert ["[/team].lost", "float32", "", "", "2"] in table


def test_lists_show_the_range_of_their_lengths(tmp_path):
    seen = ms.Ragged(torch.tensor([4, -2, 9, 1]), [3, 0, 1])
    table = inspected(tmp_path, [TensorDict(seen=seen, x=[5, 6, 7]), TensorDict(seen=seen[2:])])
    assert table[-2:] == [
        ["seen", "int64", "-2", "9", "0", "0..3"],
        ["x", "int64", "5", "7", "0", ""],
    ]


def test_a_list_of_episodes_counts_as_so_many_envs(tmp_path):
    env = ms.from_pettingzoo("tests.cli.toy_envs:Team")
    episodes = [env.rollout(steps, return_contiguous=False) for steps in (4, 1)]
    assert inspected(tmp_path, episodes)[2] == ["agents", "1", "2.5", "5.000"]


def test_a_bare_tensor_and_a_save_without_a_spec(tmp_path):
    assert inspected(tmp_path, torch.arange(3))[1:] == [["", "int64", "0", "2", "0"]]
    assert "has no spec" in run("inspect", tmp_path, "--json", status=2).stderr


def test_version_1_files_open():
    table = rows(run("inspect", V1 / "save").stdout)
    assert ["agents.shape", "uint64", str(2**64 - 2), str(2**64 - 1), "0"] in table
    assert ["say", "object", "", "", "0"] in table
    assert "Group 'agents': 4 agents of 2 kinds" in run("inspect", V1 / "spec.json").stdout
    assert ms.from_json(run("inspect", V1 / "save", "--json").stdout) == ms.load(V1 / "save")[1]


def test_any_spec_opens(tmp_path):
    leaves = [ms.DiscreteTensorSpec(2), ms.DiscreteTensorSpec(3)]
    team = torch.stack([ms.CompositeSpec(move=leaf) for leaf in leaves])
    for spec in (leaves[1], torch.stack(leaves), team, ms.CompositeSpec(move=leaves[1])):
        (file := tmp_path / "spec.json").write_text(spec.to_json())
        assert "one of 3" in run("inspect", file).stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("run.gif", ["toy_envs:Film"]),
        ("new/run.MP4", ["toy_envs:Film"]),
        ("run.gif", ["toy_envs:Film", "--arg", "grows=true"]),
        ("run.gif", ["toy_envs:vector", "--arg", "of=Film"]),
    ],
)
def test_a_video_has_the_first_frame_and_one_after_each_step(name, words, tmp_path):
    result = run("rollout", *words, "--video", tmp_path / name, "--out", tmp_path)
    assert "Filmed 5 frames" in result.stdout
    assert result.stderr == ""
    frames = imageio.mimread(tmp_path / name)
    brightness = [np.atleast_3d(frame)[..., :3].mean() for frame in frames]
    assert brightness == pytest.approx([0, 50, 100, 150, 200], abs=3)
    assert ms.load(tmp_path)[0].shape[-1] == 4


def test_a_real_env_is_asked_for_arrays(tmp_path):
    run("rollout", "classic/tictactoe-v3", "--steps", 1, "--video", tmp_path / "game.gif")
    before, after = imageio.mimread(tmp_path / "game.gif")
    assert (before[..., :3] != after[..., :3]).any()


@pytest.mark.parametrize(
    ("words", "name", "cause"),
    [
        # The env raises in its first step, so these show that none is taken.
        (["toy_envs:Team", "--arg", "fault=raise"], "run.gif", r"no render\(\).*leave out --video"),
        (["toy_envs:Team", "--arg", "fault=raise"], "run.avi", r"\.gif or \.mp4, found '.*avi'"),
        (["toy_envs:Team", "--arg", "fault=raise"], "run.gif/in.gif", "can't write"),
        (["toy_envs:Film", "--arg", "render_mode=ansi"], "run.gif", r"render\(\) gave.*str"),
        (["toy_envs:Countdown"], "run.gif", r"no render\(\)"),
    ],
)
def test_what_cant_be_filmed_gets_one_line_and_changes_nothing(words, name, cause, tmp_path):
    (earlier := tmp_path / "run.gif").write_text("an earlier video")
    (line,) = run("rollout", *words, "--video", tmp_path / name, status=2).stderr.splitlines()
    assert re.search(cause, line)
    assert list(tmp_path.iterdir()) == [earlier]
    assert earlier.read_text() == "an earlier video"


@pytest.mark.parametrize("module", ["imageio.v2", "imageio_ffmpeg"])
def test_a_missing_writer_names_its_extra(module, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    result = run("rollout", "toy_envs:Film", "--video", tmp_path / "run.mp4", status=2)
    assert 'pip install ".[video]"' in result.stderr


def test_a_refused_save_doesnt_cost_the_video(tmp_path):
    (tmp_path / "notes.txt").touch()
    run("rollout", "toy_envs:Film", "--video", tmp_path / "run.gif", "--out", tmp_path, status=2)
    assert len(imageio.mimread(tmp_path / "run.gif")) == 5


def test_rollout_and_inspect_ignore_what_lies_in_a_leavers_place(tmp_path):
    played = rows(run("rollout", "toy_envs:pensioned", "--out", tmp_path).stdout)[1:]
    saved = rows(run("inspect", tmp_path).stdout)[1:3]
    assert [row[-1] for row in played] == [row[-1] for row in saved] == ["1.000", "8.000"]


MANY = 10**9


@pytest.mark.parametrize("entries", [{}, {"done": torch.empty(1, MANY, 0)}, {"say": "hello"}])
def test_a_tiny_save_of_a_billion_agents(tmp_path, entries):
    many, paid = TensorDict(entries, [1, MANY]), TensorDict({"reward": [[[2.0]]]}, [1, 1])
    for data in TensorDict(agents=many, batch_size=[1]), many.expand(1000, MANY):
        assert len(inspected(tmp_path, data)) == 1 + len(entries)
    uneven = TensorDict(agents=lazy_stack([paid[0], many[0]]), batch_size=[2])
    assert ["agents.reward", "float32", "2", "2", "0"] in inspected(tmp_path, uneven)
    step = TensorDict(agents=many, next={"agents": paid}, batch_size=[1])
    assert inspected(tmp_path, step)[1] == ["agents", "0", "1", "2.000"]


def test_a_tiny_spec_of_a_billion_agents(tmp_path):
    spec = ms.from_pettingzoo("mpe2.simple_v3").specs.clone().unlock_(recurse=True)
    for key in [key for key in spec.keys(True) if key[-1] == "agents"]:
        spec[key] = ms.CompositeSpec(shape=(MANY,))
    (file := tmp_path / "spec.json").write_text(spec.to_json())
    assert "1,000,000,000 agents are past the limit" in run("inspect", file, status=2).stderr
    assert f"members {MANY} != 1" in run("diff", file, "mpe2.simple_v3", status=1).stdout
    assert "shape=(2,)" in run("diff", "toy_envs:Team", file, status=1).stdout
