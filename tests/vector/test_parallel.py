"""`ParallelEnv`, on real processes."""

import atexit
import copy
import gc
import os
import resource
import tempfile
import time
from functools import partial

import psutil
import pytest
import torch

import marlspec as ms
from marlspec.vector.shared_memory import nameless_file, reserve
from tests.vector import engines
from tests.vector.engines import MAKERS


def shared_memory():
    """The mappings of files without a name. Those in /dev/shm, which may be too small, have one."""
    # A Python without `memfd_create`, such as conda's, maps a temporary file.
    start = "/memfd:marlspec" if hasattr(os, "memfd_create") else f"{tempfile.gettempdir()}/#"
    return sum(m.path.startswith(start) for m in psutil.Process().memory_maps(grouped=False))


@pytest.fixture(autouse=True)
def _no_earlier_mappings():
    """An earlier test's exception may hold one, which could go while a later test counts them."""
    gc.collect()


@pytest.mark.parametrize("name", MAKERS)
def test_it_gives_serial_data_and_then_fails_cleanly(name):
    torch.ones(200, 200) @ torch.ones(200, 200)  # Workers must start although torch has threads.
    make, before = partial(engines.rigged, MAKERS[name]), shared_memory()
    with ms.ParallelEnv(3, make, workers=2, timeout=engines.TIMEOUT.get(name, 60)) as env:
        engines.assert_gives_serial_data(env, name)
        assert shared_memory() == before + 1
        supervisor = env.call("run", os.getppid)[0]
        engines.assert_fails_cleanly(env, engines.ENDINGS[name])
        assert not psutil.pid_exists(supervisor)


@pytest.mark.newest
def test_workers_are_like_the_script_and_only_the_late_are_killed(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    before = shared_memory()
    with engines.script_settings():
        env = ms.ParallelEnv(3, lambda: engines.diarist(tmp_path), workers=3)
        engines.assert_workers_are_like_the_script(env)
    with pytest.raises(TypeError, match="can't be copied.*state_dict"):
        copy.deepcopy(env)
    pids = env.call("run", os.getpid)

    def hang_at_exit():
        if os.getpid() == pids[1]:
            atexit.register(time.sleep, 300)

    env.call("run", hang_at_exit)
    with pytest.warns(UserWarning, match="killed workers"):
        env.close()
    engines.assert_gone(pids)
    for path in tmp_path.glob(f"{pids[1]}-*"):
        path.unlink()
    engines.assert_nothing_was_lost(tmp_path, 2)
    assert capfd.readouterr().out.count("no line end") >= 2
    assert shared_memory() == before


def test_start_up_has_its_own_allowance_and_specs_that_differ_show_the_diff(tmp_path):
    engine = partial(ms.ParallelEnv, workers=2, timeout=0.5)
    engines.assert_specs_that_differ_show_the_diff(engine, tmp_path, delay=1)


def test_an_env_that_cannot_be_made_is_named():
    with pytest.raises(RuntimeError, match="env 0 raised SpecError: unknown env"):
        ms.ParallelEnv(1, lambda: ms.from_pettingzoo("nowhere_v0"))


def test_a_lack_of_shared_memory_is_named():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with nameless_file() as file, pytest.raises(OSError, match="2,000,000 bytes of shared memory"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
        try:
            reserve(file, 2 * 10**6)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
