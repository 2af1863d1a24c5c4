"""Saves in real processes that are killed, run out of room, or race each other."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import sys

import pytest
import torch

from marlspec import load, save

FILE = "marlspec.safetensors"
OLD, NEW = torch.zeros(10), torch.ones(100_000)

# A forked child has torch loaded already, which makes a process for each kill affordable.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def start(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join()
    return process.exitcode


@pytest.fixture(params=["new", "empty", "earlier save"])
def prepare(request):
    """Sets a folder up, and gives a check that it is as it was."""

    def prepare(folder):
        folder.parent.mkdir(exist_ok=True)
        if request.param == "new":
            return lambda: not folder.exists()
        if request.param == "empty":
            folder.mkdir()
            return lambda: folder.exists() and not (folder / FILE).exists()
        save(folder, OLD)
        return lambda: torch.equal(load(folder)[0], OLD)

    return prepare


def save_until(folder, count):
    """Dies just before the save's `count`th dealing with the file system."""
    counter = itertools.count()

    def hook(event, _):
        if event.startswith(("open", "os.", "fcntl.")) and next(counter) == count:
            signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(hook)
    save(folder, NEW)


def save_with_little_room(folder, on_limit):
    signal.signal(signal.SIGXFSZ, on_limit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (NEW.nbytes // 2,) * 2)
    try:
        save(folder, NEW)
    except OSError as error:
        os._exit(error.errno if error.filename == str(folder) else 1)


def assert_next_save_clears_up(folder):
    save(folder, OLD)
    assert sorted(folder.parent.rglob("*")) == [folder, folder / FILE]


def test_killed_at_each_step(tmp_path, prepare):
    untouched = []
    for count in itertools.count():
        folder = tmp_path / str(count) / "run"
        is_untouched = prepare(folder)
        code = exit_code(start(save_until, folder, count))
        untouched.append(is_untouched())
        assert untouched[-1] or torch.equal(load(folder)[0], NEW)
        assert_next_save_clears_up(folder)
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert untouched == sorted(untouched, reverse=True)
    assert untouched.count(True) > 5 and untouched.count(False) > 1


def test_killed_halfway_through_the_bytes(tmp_path, prepare):
    is_untouched = prepare(folder := tmp_path / "run")
    assert exit_code(start(save_with_little_room, folder, signal.SIG_DFL)) == -signal.SIGXFSZ
    assert is_untouched()
    assert_next_save_clears_up(folder)


def test_out_of_room(tmp_path, prepare):
    is_untouched = prepare(folder := tmp_path / "run")
    before = sorted(tmp_path.rglob("*"))
    assert exit_code(start(save_with_little_room, folder, signal.SIG_IGN)) == errno.EFBIG
    assert is_untouched()
    assert sorted(tmp_path.rglob("*")) == before


def test_readers_see_whole_saves_while_writers_race(tmp_path):
    def write(n):
        for _ in range(40):
            save(folder, torch.full((n * 1000,), n))

    folder = tmp_path / "run"
    writers = [start(write, n) for n in (1, 2, 3)]
    while any(writer.is_alive() for writer in writers):
        if folder.exists():
            data, _ = load(folder)
            assert (data == len(data) // 1000).all()
    assert [exit_code(writer) for writer in writers] == [0, 0, 0]
    assert sorted(tmp_path.rglob("*")) == [folder, folder / FILE]
