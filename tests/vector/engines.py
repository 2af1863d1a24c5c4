"""What all three engines must do.

Each worker of Ray's, and each `ParallelEnv`, costs an interpreter. So one vector serves all the
checks on one env, and ends in one of the ways that a vector can fail.
"""

import atexit
import os
import random
import signal
import socket
import time
import warnings
from contextlib import contextmanager

import numpy as np
import pettingzoo
import psutil
import pytest
import torch

import marlspec as ms
from tests.envs.toys import Clock, Scouts, assert_same, clock


def busy_team():
    """Dynamic, transformed, with masks, and with a recurrent state."""
    primer = ms.TensorDictPrimer(m=ms.UnboundedContinuousTensorSpec(2), random=True)
    return ms.TransformedEnv(Scouts(dynamic=True), ms.Compose(ms.RewardSum(), primer))


def talking_clock():
    info = ms.CompositeSpec(note=ms.NonTensorSpec(()))
    return ms.from_pettingzoo(Clock(limits=(2, 3)), info=info)


MAKERS = {
    "speaker": lambda: ms.from_pettingzoo("mpe2.simple_speaker_listener_v4", max_cycles=5),
    "tictactoe": lambda: ms.from_pettingzoo("classic/tictactoe-v3"),
    "busy": busy_team,
    "talking": talking_clock,
}


def assert_gone(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, pids))


def rigged(make):
    """Gives the raw env methods for `call`: to run a function there, and to spoil its next step."""
    env = make()
    raw, set_seed = env.unwrapped, env.set_seed

    def remember(seed):
        raw.given_seed = seed
        set_seed(seed)

    def spoil(seed, trouble):
        if raw.given_seed == seed:
            raw.step = lambda actions: trouble()

    env.set_seed, raw.spoil, raw.run = remember, spoil, lambda function: function()
    return env


def assert_gives_serial_data(env, name):
    options = {"break_when_any_done": False, "return_contiguous": name != "busy"}
    with ms.SerialEnv(env.batch_size[0], MAKERS[name]) as serial:
        serial.set_seed(5)
        expected = serial.rollout(25, **options)
        state, resumed = serial.state_dict(), serial.rollout(6, **options)
    for policy in (None, env.rand_action):
        env.set_seed(5)
        assert_same(env.rollout(25, policy, **options), expected)
    own = env.state_dict()
    ms.check_env_specs(env, steps=12)
    with pytest.raises(ms.SpecError, match="another env's"):
        env.load_state_dict(clock().state_dict())
    for each in (state, own):
        env.load_state_dict(each)
        assert_same(env.rollout(6, **options), resumed)
    with pytest.raises(AttributeError, match="env 0 has no method 'set_level'"):
        env.call("set_level", 2)
    if name in CHECKS:
        CHECKS[name](env)


def assert_only_finished_envs_restart_and_returned_data_stays(env):
    env.set_seed(5)  # Clocks keep their first seed, so env 0 has 3 steps and env 1 has 2.
    out = env.rollout(4, break_when_any_done=False)
    first = env.reset(options={"x": 1})
    assert first["agents", "info", "note"] == [["0 {'x': 1}"] * 2] * 3
    kept = first.clone()
    env.rand_step(first.clone())
    env.rollout(3)
    assert_same(first, kept)
    with pytest.raises(RuntimeError, match="env 1 has ended"):
        env.rand_step(first)
    assert out["agents"][:2, :, 1]["observation"][..., 0].tolist() == [[0, 1, 2, 0], [0, 1, 0, 1]]
    seen = out["next", "agents"][:2, :, 1]["observation"][..., 0]
    assert seen.tolist() == [[1, 2, 3, 1], [1, 2, 1, 2]]


def assert_no_illegal_move_is_drawn_and_a_refused_one_steps_no_env(env):
    env.set_seed(0)
    out = env.rollout(200, break_when_any_done=False)
    agents = out["agents"]
    legal = agents["action_mask"].gather(-1, agents["action"].unsqueeze(-1))[..., 0]
    assert legal[agents["mask"]].all() and not out["next", "truncated"].any()
    assert (out["next", "done"][0] != out["next", "done"][1]).any()
    current = env.reset()
    current["agents", "action"] = torch.tensor([[4, 0], [9, 0], [4, 0]])
    with pytest.raises(ms.SpecError, match="env 1, agent 'player_1'.*found 9"):
        env.step(current)
    current["agents", "action"] = torch.tensor([[4, 0]] * 3)
    assert env.step(current)["next", "agents", "action_mask"].sum() == 24


def assert_a_dynamic_dim_that_is_not_the_first_keeps_its_place(env):
    for in_workers in False, True:
        batch = next(env.batches(6, in_workers=in_workers))
        lidar = batch["next", "agents"][..., 0]["lidar"]
        assert type(lidar) is ms.Ragged
        expected = [torch.full((3, t + 1, 2), float(t)).tolist() for t in (1, 2, 3, 4, 1, 2)]
        assert lidar.tolist() == [expected] * 3


def assert_texts_and_options_travel(env):
    assert_only_finished_envs_restart_and_returned_data_stays(env)
    for contiguous in True, False:
        options = {"in_workers": True, "return_contiguous": contiguous, "options": {"a": 1}}
        batch = next(env.batches(3, **options))
        notes = [[batch[i, t]["agents"][0]["info", "note"] for t in range(3)] for i in range(2)]
        assert notes == [["0 {'a': 1}", "1 None", last] for last in ("2 None", "0 {'a': 1}")]


CHECKS = {
    "busy": assert_a_dynamic_dim_that_is_not_the_first_keeps_its_place,
    "talking": assert_texts_and_options_travel,
    "tictactoe": assert_no_illegal_move_is_drawn_and_a_refused_one_steps_no_env,
}
ENDINGS = {"busy": "raise", "speaker": "die", "talking": "hang", "tictactoe": "interrupt"}
TIMEOUT = {"talking": 5}


def assert_fails_cleanly(env, ending):
    """Env 2 of 3 meets the trouble."""
    parent = os.getpid()
    trouble, error, text = {
        "raise": (lambda: 1 / 0, RuntimeError, r"(?s)^env 2 raised ZeroDivisionError.*engines\.py"),
        "die": (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            RuntimeError,
            "worker of .*env 2 died",
        ),
        "hang": (lambda: time.sleep(300), TimeoutError, "^the worker of [^;]*env 2 didn't"),
        "interrupt": (
            lambda: (os.kill(parent, signal.SIGINT), time.sleep(300)),
            KeyboardInterrupt,
            None,
        ),
    }[ending]
    pids = set(env.call("run", os.getpid)) - {parent}
    env.set_seed(0)
    env.call("spoil", 2, trouble=trouble)
    # A shell ignores Ctrl-C in its background jobs, and children inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error, match=text):
            env.rollout(5, return_contiguous=False)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_gone(pids)
    if not pids:
        env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def assert_specs_that_differ_show_the_diff(engine, folder, delay=0):
    def make():
        time.sleep(delay)
        try:
            (folder / "first").mkdir()
        except FileExistsError:
            return clock(width=4)
        return clock()

    with pytest.raises(ms.SpecError, match=r"(?s)env 0 and env 1 differ.*observation"):
        engine(2, make)


@contextmanager
def script_settings():
    """What a script may have set for its process, before it makes a vector."""
    pettingzoo.register("parallel", "script/Clock-v0", lambda: Clock(width=7))
    socket.setdefaulttimeout(30)
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        socket.setdefaulttimeout(None)
        torch.set_default_dtype(torch.float32)
        del pettingzoo.parallel_registry["script/Clock-v0"]


def diarist(folder):
    """An env by a registered id, that leaves output in buffers and in an exit handler."""
    env = rigged(lambda: ms.from_pettingzoo("script/Clock-v0"))
    raw, name = env.unwrapped, f"{os.getpid()}-{id(env)}"
    raw.diary = (folder / f"{name}.diary").open("w")
    raw.diary.write("unflushed")
    raw.close = (folder / f"{name}.closed").touch
    atexit.register(lambda: (time.sleep(0.5), (folder / f"{name}.exited").touch()))
    print("no line end", end="")
    return env


def assert_workers_are_like_the_script(env):
    assert env.agent_spec()[1]["observation"].shape == (7,)
    found = env.call("run", lambda: (torch.get_default_dtype(), socket.getdefaulttimeout()))
    assert set(found) == {(torch.float64, 30)}
    for draw in (lambda: torch.rand(()).item(), lambda: np.random.rand(), lambda: random.random()):
        assert len(set(env.call("run", draw))) == len(found)
    with pytest.warns(UserWarning, match="from afar"):
        env.call("run", lambda: warnings.warn("from afar", stacklevel=1))
    env.rollout(2)


def assert_nothing_was_lost(folder, envs):
    assert [path.read_text() for path in folder.glob("*.diary")] == ["unflushed"] * envs
    assert len(list(folder.glob("*.closed"))) == len(list(folder.glob("*.exited"))) == envs
