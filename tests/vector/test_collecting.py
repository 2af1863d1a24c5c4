"""The policy that collects is the caller's; `prefetch`; and what a failure costs.

Workers take seconds to start, so the tests share one vector.
"""

import importlib
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import nn

import marlspec as ms
from tests.envs.toys import assert_same
from tests.vector.workers import STATS, assert_same_state

make = partial(ms.from_pettingzoo, "mpe2.simple_v3", max_cycles=5)


@pytest.fixture(scope="module")
def vector():
    with ms.ParallelEnv(2, make, workers=2) as env:
        yield env


@pytest.fixture(params=["serial", "by steps", "in workers"])
def engine(request, vector):
    """A vector, and whether to collect in its workers."""
    is_serial = request.param == "serial"
    return ms.SerialEnv(2, make) if is_serial else vector, request.param == "in workers"


def marking(env, mark, steps=2, in_workers=True, **options):
    """Batches whose `"mark"` is what `mark()` gives where the policy runs."""

    def act(rows):
        return {"action": [0] * len(rows), "mark": torch.full((len(rows),), float(mark()))}

    policy = ms.TeamPolicy(env, {"agents": act})
    return env.batches(steps, policy, in_workers=in_workers, **options)


def marks(batch):
    return batch["agents", "mark"].unique().tolist()


# The user's modules, which only this process can import

SETTINGS = """
import threading
level, lock = 0, threading.Lock()
"""
AGENT = """
import enum, functools, typing, torch
import team.settings
from team import settings

net = torch.nn.Linear(1, 1, bias=False)

class Mood(enum.Enum):
    CALM = 1

T = typing.TypeVar("T")

class Actor(torch.nn.Module):
    level: T = 0
    @functools.cached_property
    def mood(self):
        return Mood.CALM
    def forward(self, x):
        return net(x) + 0 * Mood.CALM.value

def by_global():
    return net.weight.item()

def by_class():
    return Actor.level

def by_module():
    return settings.level

def by_package():
    return team.settings.level

def by_late_import():
    def inner():
        from .settings import level
        return level
    return inner()

@torch.no_grad()
def by_decorated():
    return net.weight.item()

@functools.cache
def by_cached():
    return settings.level

@functools.cache
def cached_net():
    return torch.nn.Linear(1, 1)

def locking():
    return settings.lock

def by_computed_name():
    return getattr(settings, "LOCK".lower(), 0)

@torch.compile(backend="eager")
def compiled(x):
    return net(x) + 0

def compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
"""


@pytest.fixture(scope="module")
def agent(vector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "team").mkdir()
    (folder / "team" / "settings.py").write_text(SETTINGS)
    (folder / "team" / "agent.py").write_text(AGENT)
    sys.path.append(str(folder))
    yield importlib.import_module("team.agent")
    sys.path.remove(str(folder))
    for name in "team", "team.agent", "team.settings":
        del sys.modules[name]


def set_level(agent, level):
    agent.net.weight.data.fill_(level)
    agent.Actor.level = agent.settings.level = level


@pytest.mark.parametrize(
    "way", ["global", "class", "module", "package", "late_import", "decorated", "cached"]
)
def test_the_users_modules_travel_as_they_are(vector, agent, way):
    batches = marking(vector, getattr(agent, f"by_{way}"))
    for level in 3, 4:
        set_level(agent, level)
        assert marks(next(batches)) == [level]


def test_what_cannot_travel_is_named(vector, agent):
    with pytest.raises(TypeError, match=r"in the global team\.settings\.lock, cannot pickle"):
        marking(vector, agent.locking)
    agent.cached_net()
    with pytest.raises(TypeError, match="the cache of cached_net holds a network"):
        marking(vector, agent.cached_net)

    def refusal(look=agent.by_computed_name):
        with pytest.raises(RuntimeError, match="wasn't sent to the workers"):
            look()
        return 1

    assert marks(next(marking(vector, refusal))) == [1]


def test_an_object_that_comes_back_leaves_its_class_alone(vector, agent):
    actor, forward = agent.Actor, agent.Actor.forward

    def policy(td):
        return vector.rand_action(td).set_non_tensor("note", {"class": actor})

    assert next(vector.batches(1, policy, in_workers=True))[0, 0]["note"] == {"class": actor}
    assert actor.forward is forward


def test_a_compiled_network_is_compiled_once(vector, agent):
    module, function = torch.compile(agent.Actor(), backend="eager"), agent.compiled
    count = agent.compilations
    batches = marking(
        vector, lambda: module(torch.ones(1)) + function(torch.ones(1)) + 100 * count()
    )
    for level in 1, 2, 3:
        set_level(agent, level)
        assert marks(next(batches)) == [200 + 2 * level]


# Generators and modes

DRAWS = {
    "python": lambda: random.Random(0).random,
    "numpy": lambda: np.random.default_rng(0).random,
    "old numpy": lambda: np.random.RandomState(0).rand,
    "torch": lambda: partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
    "space": lambda: spaces.Discrete(2**20).sample,
    "seeded space": lambda: spaces.Discrete(2**20, seed=0).sample,
    "python's global": lambda: lambda: random.random(),
    "numpy's global": lambda: lambda: np.random.rand(),
}


@pytest.mark.parametrize("source", DRAWS)
def test_generators_differ_among_workers_and_batches_and_a_run_repeats(vector, source):
    draw, other, runs = DRAWS[source](), DRAWS[source](), []
    env = ms.TransformedEnv(vector, ms.Apply(lambda x: torch.full_like(x, other()), "reward"))
    for _ in range(2):
        env.set_seed(0)
        batches = marking(env, draw)
        runs.append(torch.cat([next(batches), next(batches)], 1))
    assert_same(*runs)
    assert len({*marks(runs[0]), *runs[0]["next", "agents", "reward"].flatten().tolist()}) == 16


def test_the_interaction_type_is_that_of_each_batch(vector):
    batches = marking(vector, lambda: interaction_type() is InteractionType.RANDOM)
    with set_interaction_type(InteractionType.RANDOM):
        assert marks(next(batches)) == [1]
    assert marks(next(batches)) == [0]


def test_a_network_may_hold_a_model_without_data(vector):
    """TorchRL's multi-agent networks do."""
    net = nn.Linear(1, 1)
    vars(net)["model"] = nn.Linear(1, 1, device="meta")
    assert marks(next(marking(vector, lambda: net(torch.zeros(1))))) == [net.bias.item()]


def test_a_policy_that_was_made_for_another_env_of_the_same_agents(vector):
    policy = ms.TeamPolicy(make(), {"agents": lambda rows: [3] * len(rows)})
    for given in policy, lambda td: policy(td):
        assert next(vector.batches(2, given, in_workers=True))["agents", "action"].eq(3).all()


# Changes at either end


class Count(ms.Transform):
    steps = 0

    def _step(self, tensordict, next_tensordict):
        self.steps += 1
        return next_tensordict

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_what_a_worker_changes_and_cannot_give_back_is_named(vector):
    norm, lazy, decaying = nn.BatchNorm1d(1), nn.LazyLinear(1), nn.Linear(1, 1)
    for env, mark, name in [
        (vector, lambda: norm(torch.ones(2, 1)).sum(), "'running_mean' of a BatchNorm1d"),
        (vector, lambda: lazy(torch.ones(1)), "'weight' of a"),
        (vector, lambda: decaying.bias.data.mul_(0.5), "'bias' of a Linear"),
        (ms.TransformedEnv(vector, Count()), int, "'steps' in the state_dict of .* Count"),
    ]:
        with pytest.raises(ms.SpecError, match=f"a worker has changed {name}"):
            next(marking(env, mark))
    norm.eval()
    assert marks(next(marking(vector, lambda: norm(torch.zeros(2, 1)).sum()))) == [0]


@pytest.mark.filterwarnings("error")
def test_a_change_to_a_transform_reaches_the_running_episodes(vector):
    shaping, normalize, counter = {"reward": 1.0}, ms.Normalize(), ms.StepCounter(9)
    shaped = ms.Apply(lambda reward: torch.full_like(reward, shaping["reward"]), "reward")
    memory = ms.TensorDictPrimer(memory=ms.UnboundedContinuousTensorSpec(3))
    others = ms.FrameStack(2), ms.RewardSum(), ms.ScaleRewards(), ms.InitTracker(), memory
    env = ms.TransformedEnv(vector, ms.Compose(normalize, counter, *others, shaped))
    batches = env.batches(2, in_workers=True)
    assert next(batches)["next", "agents", "reward"].eq(1).all()
    ms.ByKind(env.agent_spec()), env.state_dict()
    shaping["reward"], normalize.frozen, counter.max_steps = 0.5, True, 3
    batch = next(batches)
    assert batch["next", "agents", "reward"].eq(0.5).all()
    assert batch["next", "step_count"][0].flatten().tolist() == [3, 1]
    assert normalize.stats[STATS].count.eq(6).all()


# Prefetch


def test_prefetched_data_is_one_update_behind_and_goes_on_through_a_look(engine):
    env, weight = ms.TransformedEnv(engine[0], ms.StepCounter()), torch.zeros(())
    batches, found = marking(env, weight.item, in_workers=engine[1], prefetch=True), []
    for _ in range(4):
        batch = next(batches)
        found.append((*marks(batch), batch["step_count"][0, 0].item()))
        weight += 1
        env.state_dict(), engine[0].call("action_space", "agent_0")
    assert found == [(0, 0), (0, 2), (1, 4), (2, 1)]


def test_prefetch_gives_the_same_data_and_state_on_every_engine(engine):
    runs, gain = [], torch.ones((), requires_grad=True)
    for base, in_workers in engine, (ms.SerialEnv(2, make), False):
        env = ms.TransformedEnv(base, normalize := ms.Normalize())
        env.set_seed(0)

        def policy(td):
            td["agents", "action"] = torch.ones(*td.batch_size, 1, dtype=torch.int64)
            return td.set("mark", gain.expand(td.batch_size) * 2)

        batches = env.batches(3, policy, in_workers=in_workers, prefetch=True)
        data = torch.cat([next(batches), next(batches)], 1)
        assert not data["mark"].requires_grad
        envs = env.state_dict()["own"]["base_env"]["own"]
        runs.append([data["next", "agents", "reward"], envs, normalize.stats[STATS].count])
    assert_same_state(*runs)


@pytest.mark.parametrize("verb", ["set_seed", "reset", "load_state_dict", "batches"])
def test_what_moves_the_envs_discards_a_prefetched_batch(engine, verb):
    env, weight = ms.TransformedEnv(engine[0], ms.StepCounter()), torch.zeros(())
    arguments = {
        "set_seed": [1],
        "reset": [],
        "load_state_dict": [env.state_dict()],
        "batches": [1],
    }
    batches = marking(env, weight.item, in_workers=engine[1], prefetch=True)
    next(batches)
    weight += 1
    getattr(env, verb)(*arguments[verb])
    if verb == "reset":  # As evaluating in the training env does, which cuts its episodes.
        with pytest.raises(RuntimeError, match="between two batches"):
            next(batches)
    batch = next(batches)
    assert marks(batch) == [1] and not batch["step_count"][:, 0].any()


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return path.exists()


def test_the_workers_collect_while_the_caller_does_something_else(vector, tmp_path):
    count, stage = iter(range(99)), {"name": "first"}

    def mark():
        (tmp_path / f"{stage['name']}-{next(count)}").touch()
        time.sleep(0.15)  # So that a batch outlasts a heartbeat.
        return wait_for(tmp_path / "learning") if stage["name"] == "third" else 0

    batches = marking(vector, mark, steps=3, prefetch=True)
    next(batches)
    stage["name"] = "third"
    next(batches)
    (tmp_path / "learning").touch()
    assert wait_for(tmp_path / "third-2")
    assert marks(next(batches)) == [1]


def test_a_second_thread_is_refused_and_disturbs_nothing(engine, tmp_path):
    def mark():
        (tmp_path / "started").touch()
        return wait_for(tmp_path / "tried")

    (env, in_workers), runs = engine, []
    state = env.state_dict()
    uses = [
        env.reset,
        env.state_dict,
        env.render,
        partial(env.rollout, 1),
        partial(env.set_seed, 1),
    ]
    for _ in range(2):
        env.set_seed(0)
        batches = marking(env, mark, in_workers=in_workers)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(next, batches)
            assert wait_for(tmp_path / "started")
            for use in (
                () if runs else (*uses, partial(env.load_state_dict, state), batches.__next__)
            ):
                with pytest.raises(RuntimeError, match="another thread"):
                    use()
            (tmp_path / "tried").touch()
            runs.append(running.result())
    assert_same(*runs)


# Failures


@pytest.mark.parametrize("prefetch", [False, True])
def test_the_episodes_go_on_after_a_refusal(vector, prefetch):
    held, env = {}, ms.TransformedEnv(vector, ms.StepCounter())
    batches = marking(env, lambda: len(held), steps=1, prefetch=prefetch)
    found = [next(batches)]
    held["lock"] = threading.Lock()
    found += [next(batches)] if prefetch else []
    with pytest.raises(TypeError, match="lock"):
        next(batches)
    held.clear()
    found.append(next(batches))
    assert [batch["step_count"][0].item() for batch in found] == list(range(len(found)))


def test_an_illegal_action_costs_its_batch_and_leaves_the_vector_open(engine):
    env, choice = ms.TransformedEnv(engine[0], ms.StepCounter()), {"action": 0}
    policy = ms.TeamPolicy(env, {"agents": lambda rows: [choice["action"]] * len(rows)})
    batches = env.batches(2, policy, in_workers=engine[1])
    next(batches)
    choice["action"] = 7
    with pytest.raises(ms.SpecError, match="env 0, agent 'agent_0', key 'action'.*found 7"):
        next(batches)
    choice["action"] = 1
    assert next(batches)["step_count"].flatten().tolist() == [0, 1, 0, 1]


def test_close_does_not_wait_for_a_prefetched_batch_and_keeps_the_state():
    with ms.ParallelEnv(1, make) as env:
        pause = {"seconds": 0}
        env.set_seed(0)
        batches = marking(env, lambda: time.sleep(pause["seconds"]) or 0, prefetch=True)
        next(batches)
        state, pause["seconds"] = env.state_dict(), 3000
        next(batches)
    assert_same_state(env.state_dict(), state)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)


def test_a_worker_that_is_lost_between_two_steps_costs_the_running_batch(vector):
    """It closes the shared vector, so it comes last."""
    pid, steps = int(marks(next(marking(vector, os.getpid)))[0]), iter(range(99))

    def wrapped(base):
        return ms.TransformedEnv(base, ms.Compose(ms.Normalize(), Count()))

    def policy(td):
        if next(steps) == 10:
            os.kill(pid, signal.SIGKILL)
        return env.rand_action(td)

    env, twin = wrapped(vector), wrapped(ms.SerialEnv(2, make))
    env.set_seed(0), twin.set_seed(0)
    batches = env.batches(7, policy)
    next(batches), next(twin.batches(7))
    with pytest.raises(RuntimeError, match="died"):
        next(batches)
    assert_same_state(env.state_dict(), twin.state_dict())
