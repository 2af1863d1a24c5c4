"""`batches(in_workers=True)` in processes and without workers, and lists of makers."""

import psutil
import pytest
import torch

import marlspec as ms
from tests.adapters.pettingzoo.toys import BOTH_FORMS
from tests.envs.toys import Counting, assert_same, clock
from tests.vector import crowds, workers


@pytest.mark.parametrize("form", workers.TEAMS)
def test_processes(form):
    workers.assert_all_that_leaves_it_open(ms.ParallelEnv, form)


@pytest.mark.parametrize("form", BOTH_FORMS)
def test_lists_and_texts_are_the_raw_envs(form):
    with ms.ParallelEnv(3, crowds.makers(form), workers=2) as env:
        crowds.assert_gives_the_raw_values(env, form)


@pytest.mark.parametrize("failure", workers.FAILURES)
def test_a_failure_in_mid_batch(failure):
    workers.assert_a_failure_closes_it(ms.ParallelEnv, failure)


def test_memory_stays_flat_over_200_batches():
    with ms.ParallelEnv(2, lambda: clock(width=4000), workers=1) as vector:
        env = ms.TransformedEnv(vector, ms.Normalize())
        net = torch.nn.Linear(500, 100)
        batches = env.batches(3, lambda td: net and env.rand_action(td), in_workers=True)
        processes, sizes = [psutil.Process(), *psutil.Process().children(recursive=True)], []
        for count in 30, 200:
            for _ in range(count):
                next(batches)
            sizes.append([process.memory_info().rss for process in processes])
    # A batch and a policy are 200 kB each, so keeping either would add 40 MB.
    assert all(after - before < 10e6 for before, after in zip(*sizes))


@pytest.mark.parametrize("make", [clock, lambda: ms.SerialEnv(2, clock)])
def test_any_other_env_collects_here_and_without_gradients(make):
    gain, runs = torch.ones((), requires_grad=True), []
    for in_workers in False, True:
        env = make()
        env.set_seed(0)

        def policy(td, env=env):
            return env.rand_action(td.set("mark", gain.expand(td.batch_size) * 2))

        runs.append(next(env.batches(3, policy, in_workers=in_workers)))
    assert [run["mark"].requires_grad for run in runs] == [True, False]
    assert torch.is_grad_enabled()
    assert_same(runs[0].detach(), runs[1])


def test_a_list_of_makers():
    env = ms.SerialEnv(2, [lambda: Counting(1), lambda: Counting(3)])
    assert env.episodes(2)["filled"].sum(1).tolist() == [1, 3]
    for engine in ms.SerialEnv, ms.ParallelEnv:
        with pytest.raises(ValueError, match="list of 3 makers.*found 2"):
            engine(3, [Counting] * 2)
        with pytest.raises(TypeError, match="function that makes a new env, found Counting"):
            engine(1, [Counting()])
