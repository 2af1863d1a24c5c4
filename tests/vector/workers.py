"""What both engines must do when they collect in their workers.

Starting workers takes seconds, so one vector serves many checks.
"""

import os
import signal
import threading
import time
import warnings
from functools import partial

import psutil
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import marlspec as ms
from marlspec.vector.collecting import HEARTBEAT
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.envs.test_paths import BUILT_IN, Untouched
from tests.envs.toys import assert_same, clock

Floats = ms.UnboundedContinuousTensorSpec
STATS = "agents", "observation", "kind_0"


def team(form, level):
    """Three agents of two kinds. The level says when the second comes, and the third leaves."""
    roles = Role(box(2)), Role(box(3), joins=level), Role(box(2), leaves=2 + level)
    return ms.from_pettingzoo(form(*roles, length=4 + level), kinds=KINDS)


KINDS = {"even": ["a_0", "a_2"], "odd": ["a_1"]}
TEAMS = {form.__name__: [partial(team, form, i) for i in range(3)] for form in (Together, InTurns)}


def by_its_eyes(rows):
    seen = rows["observation"].flatten(1).sum(1)
    entries = {"action": (seen * 100).long() % 3, "seen": seen.bfloat16()}
    return entries | ({("next", "hidden"): rows["hidden"] + 1} if "hidden" in rows else {})


def assert_batches_equal(theirs, ours, policy, steps=4, **options):
    runs = []
    for env, in_workers in (theirs, False), (ours, True):
        env.set_seed(3)
        batches = env.batches(steps, policy(env), in_workers=in_workers, **options)
        runs.append([next(batches) for _ in range(3)])
    for expected, found in zip(*runs):
        assert found.names == expected.names
        assert_same(found, expected)


def assert_like_serial_under_any_transforms(env, makers):
    serial = ms.SerialEnv(len(makers), makers)
    stateless = [name for name in BUILT_IN if name not in ("normalize", "memories", "scale")]

    @settings(max_examples=10)
    @given(st.lists(st.sampled_from(stateless), unique=True, max_size=4), st.data())
    def check(names, data):
        cut, plain = data.draw(st.integers(0, len(names))), data.draw(st.booleans())

        def wrapped(vector):
            chain = [BUILT_IN[name](3) for name in names]
            inner = ms.TransformedEnv(vector, ms.Compose(*chain[:cut]))
            return ms.TransformedEnv(inner, ms.Compose(Untouched(), *chain[cut:]))

        def policy(env):
            own = ms.TeamPolicy(env, {"agents": by_its_eyes})
            return (lambda td: own(td)) if plain else own

        pair = (wrapped(serial), wrapped(env)) if names else (serial, env)
        assert_batches_equal(*pair, policy, return_contiguous=data.draw(st.booleans()))

    check()


def assert_the_policy_is_sent_for_each_batch(env):
    net, notes = torch.nn.Linear(1, 1), {"calls": 0, "mark": 1.0}
    memory = ms.CompositeSpec(h=Floats((3, 1)), shape=(3,))
    primed = ms.TransformedEnv(env, ms.TensorDictPrimer(memory))

    def policy(td):
        notes["calls"] += 1
        count = torch.full(td.batch_size, primed.batch_size[0])
        mark = net(td["h"]) * 0 + net.bias + notes["mark"]
        td.update({"mark": mark, "envs": count, "noise": torch.rand(td.batch_size)})
        return primed.rand_action(td)

    runs = []
    for _ in range(2):
        primed.set_seed(1)
        net.bias.data.zero_(), notes.update(mark=1.0)
        batches = primed.batches(5, policy, in_workers=True)
        first = next(batches)
        net.bias.data += 10
        notes["mark"] = 2.0
        runs.append(torch.cat([first, next(batches)], 1))
    run = runs[0]
    assert run["mark"][0, :, 0].tolist() == [1] * 5 + [12] * 5 and not run["mark"].requires_grad
    assert run["envs"][:, 0].tolist() == [1, 2, 2] and notes["calls"] == 0
    assert run["noise"].unique().numel() == 30
    assert_same(*runs)


def assert_statistics_are_pooled(env, makers):
    found = []
    for vector, in_workers in (ms.SerialEnv(3, makers), False), (env, True):
        normalize = ms.Normalize()
        wrapped = ms.TransformedEnv(vector, normalize)
        follower = ms.TransformedEnv(makers[0](), ms.Normalize(stats=normalize.stats, frozen=True))
        wrapped.set_seed(0)
        policy = ms.TeamPolicy(wrapped, {"agents": lambda rows: [1] * len(rows)})
        batches = wrapped.batches(5, policy, in_workers=in_workers)
        next(batches), next(batches)
        normalize.frozen = True
        found.append(
            (next(batches)["next", "agents"], normalize.state_dict(), follower.reset(seed=0))
        )
    (batch, state, first), (own_batch, own_state, own_first) = found
    for name, moments in state.items():
        for field in "count", "mean", "var":
            torch.testing.assert_close(own_state[name][field], moments[field])
    for ours, theirs in (own_batch, batch), (own_first["agents"], first["agents"]):
        torch.testing.assert_close(ours[..., 1]["observation"], theirs[..., 1]["observation"])


def assert_a_step_in_between_is_noticed(env):
    counted = ms.TransformedEnv(env, ms.StepCounter())
    batches = counted.batches(2, in_workers=True)
    with warnings.catch_warnings(action="error"):
        assert [next(batches)["step_count"][2, 0].item() for _ in range(2)] == [0, 2]
    with pytest.raises(RuntimeError, match="call reset"):
        env.rand_step()
    env.rollout(1)
    with pytest.raises(RuntimeError, match="between two batches"):
        next(batches)
    here = counted.batches(1)
    next(here)
    assert not next(counted.batches(2, in_workers=True))["step_count"][:, 0].any()
    with pytest.raises(RuntimeError, match="between two batches"):
        next(here)


def assert_refusals_move_no_env(env):
    class Locked(ms.Transform):
        def __init__(self):
            self.lock = threading.Lock()

    class Homesick:
        def __call__(self, td):
            return td

        def __reduce__(self):
            return __import__, ("no_such_module",)

    lock, far = threading.Lock(), torch.nn.Linear(1, 1)
    with FakeTensorMode():  # It makes a GPU's tensors where there is no GPU.
        far.register_buffer("scale", torch.empty(1, device="cuda"))

    def locking(td):
        return lock

    locked = ms.TransformedEnv(env, ms.Compose(ms.RewardSum(), Locked()))
    distant = ms.TransformedEnv(env, ms.Apply(lambda x: x + 0 * len(far.bias)))
    current = env.rand_action(env.reset(seed=0))
    for wrapped, policy, message in [
        (env, locking, "the policy locking can't be sent.*lock.*without in_workers"),
        (env, ms.TeamPolicy(env, {"agents": far}), "TeamPolicy.*on cuda.*on the CPU"),
        (locked, None, "the transform Locked can't be sent"),
        (distant, None, "the transform Apply.*on cuda"),
        (env, Homesick(), "can't make its copy.*no_such_module"),
    ]:
        with pytest.raises(TypeError, match=message):
            next(wrapped.batches(2, policy, in_workers=True))
    found = env.step(current.clone())
    env.reset(seed=0)
    assert_same(found, env.step(current))


def assert_a_long_batch_is_prefetched_whole(env):
    """A worker says after each of these steps that it is going on."""
    counted = ms.TransformedEnv(env, ms.StepCounter())

    def slow(td):
        time.sleep(HEARTBEAT)
        return counted.rand_action(td)

    batches = counted.batches(2, slow, in_workers=True, prefetch=True)
    assert [next(batches)["step_count"][2].flatten().tolist() for _ in range(2)] == [[0, 1], [2, 3]]


def assert_all_that_leaves_it_open(engine, form):
    makers = TEAMS[form]
    with engine(3, makers, workers=2) as env:
        assert_like_serial_under_any_transforms(env, makers)
        assert_the_policy_is_sent_for_each_batch(env)
        assert_statistics_are_pooled(env, makers)
        assert_a_step_in_between_is_noticed(env)
        assert_a_long_batch_is_prefetched_whole(env)
        assert_refusals_move_no_env(env)
        assert_unlike_entries_from_two_workers_are_refused(env)


def assert_unlike_entries_from_two_workers_are_refused(env):
    """The first of the two has one env, and the second has two."""
    ones = torch.ones(1), torch.ones(2)
    for marks in [
        (ones[0], torch.ones(2, 2)),
        (ones[0], ones[1].double()),
        ("text", ones[1]),
        (ones[0], None),
    ]:

        def policy(td, marks=marks):
            mark = marks[len(td) - 1]
            return env.rand_action(td if mark is None else td.set("mark", mark))

        batches = env.batches(1, policy, in_workers=True)
        with pytest.raises(ms.SpecError, match="key 'mark': expected the same entry from each"):
            next(batches)


FAILURES = {
    "raise": (RuntimeError, "(?s)worker of env 1.*in policy.*ZeroDivisionError"),
    "interrupt": (KeyboardInterrupt, None),
    "die": (RuntimeError, "worker of env 1.*died"),
    "hang": (TimeoutError, "worker of env 1.*didn't answer in 3.25 s"),
}


def assert_same_state(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same_state(list(found.values()), list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same_state(*pair)
    else:
        assert torch.equal(found, expected) if torch.is_tensor(expected) else found == expected


def assert_a_failure_closes_it(engine, failure):
    normalize, armed, parent = ms.Normalize(), [], os.getpid()

    def policy(td):
        is_second = env.base_env.call("observation_space", "a_1")[0].high[0] == 999
        if armed and is_second and td["step_count"] == 3:
            if failure == "raise":
                raise ZeroDivisionError
            if failure == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if failure == "interrupt":
                os.kill(parent, signal.SIGINT)
            time.sleep(300)
        return env.rand_action(td)

    def make(high):
        made = clock()
        made.unwrapped.pid = os.getpid
        made.unwrapped.observation_space = lambda agent: spaces.Box(0, high, (1,))
        return made

    vector = engine(2, [partial(make, 1000), partial(make, 999)], workers=2)
    env = ms.TransformedEnv(vector, ms.Compose(normalize, ms.StepCounter()))
    processes = list(map(psutil.Process, vector.call("pid")))
    env.set_seed(0)
    batches = env.batches(2, policy, in_workers=True)
    next(batches), armed.append(True)
    before, state, vector._timeout = normalize.stats[STATS], env.state_dict(), 3
    # A shell ignores Ctrl-C in its background jobs, and children inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(FAILURES[failure][0], match=FAILURES[failure][1]):
            next(batches)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same_state(env.state_dict(), state)
    assert before.count.tolist() == [6, 6] and normalize.stats[STATS] is before
    assert not psutil.wait_procs(processes, timeout=20)[1]
    with pytest.raises(RuntimeError, match="closed"):
        env.batches(2, in_workers=True)
