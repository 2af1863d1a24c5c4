"""Envs with lists and texts, in which agents come and go, held to the raw envs' own values."""

from functools import partial

from gymnasium import spaces

import marlspec as ms
from tests.adapters.pettingzoo import oracle
from tests.adapters.pettingzoo.toys import Role, box

# Older Gymnasium keeps its default letters in a set, whose order differs among processes.
LETTERS = "abcdefghijklmnop"
SCOUT = spaces.Dict(
    near=spaces.Sequence(box(2), stack=True),
    name=spaces.Text(3, charset=LETTERS),
    words=spaces.Sequence(spaces.Text(2, charset=LETTERS)),
)
TANK = spaces.Dict(near=spaces.Sequence(box(3)), pose=box(2))
ORDERS = spaces.Sequence(spaces.Discrete(3))
HEARD = ms.CompositeSpec(heard=ms.UnboundedDiscreteTensorSpec(()))


def raw_crowd(form, level):
    """The level says when the tank comes, when a scout dies, and how long an episode is."""
    roles = Role(SCOUT, ORDERS), Role(TANK, joins=level), Role(SCOUT, ORDERS, leaves=1 + level)
    raw = form(*roles, length=3 + level, tell=lambda step, agent: {"heard": heard(raw)})
    return raw


def crowd(form, level):
    return ms.from_pettingzoo(raw_crowd(form, level), info=HEARD)


def makers(form):
    return [partial(crowd, form, level) for level in range(3)]


def give_orders(env, tensordict):
    """Random actions, but each scout gives as many orders as it sees things, and some give none."""
    env.rand_action(tensordict)
    for scout in 0, 2:
        agent = tensordict["agents"][:, scout]
        near = agent["observation", "near"]
        agent["action"] = near.with_values(near.values()[:, 0].long() % 3)
    return tensordict


def assert_gives_the_raw_values(env, form):
    """Two batches in each way of collecting. The envs restart at different times."""
    for in_workers, contiguous in (False, True), (True, True), (True, False):
        env.set_seed(7)
        options = {"in_workers": in_workers, "return_contiguous": contiguous}
        batches = env.batches(4, partial(give_orders, env), **options)
        first, second = next(batches), next(batches)
        for batch in first, second:
            scout = batch["agents"][..., 0] if contiguous else batch[:, 0]["agents"][..., 0]
            assert type(scout["observation", "near"]) is type(scout["action"]) is ms.Ragged
            assert scout["action"].lengths().equal(scout["observation", "near"].lengths())
        for level in range(3):
            steps = [batch[level, t] for batch in (first, second) for t in range(4)]
            assert_replays(steps, form, level, seed=7 + level)


def assert_replays(steps, form, level, seed):
    """The raw env, given the actions of these steps, shows what they hold."""
    alone, raw = crowd(form, level), raw_crowd(form, level)
    alone.reset(seed=seed)
    start = partial(oracle.TurnTwin if hasattr(raw, "last") else oracle.ParallelTwin, raw)
    twin = start(seed, None)
    for step in steps:
        oracle.assert_data(alone, raw, step, twin.seen, twin.ends, twin.acting)
        agents = oracle.agents_in(alone, step)
        actions = {a: agents[a]["action"] for a in twin.acting}
        twin.step({a: oracle.raw_action(raw.action_space(a), actions[a]) for a in actions})
        alone.step(step.exclude("next"))  # It only tells the oracle who is there.
        oracle.assert_data(alone, raw, step["next"], twin.seen, twin.ends, twin.acting)
        for name, agent in oracle.agents_in(alone, step["next"]).items():
            if name in twin.seen:
                assert agent["info", "heard"] == twin.seen[name][1]["heard"]
        if not raw.agents:
            alone.reset()  # It derives the next episode's seed, as the vector's env did.
            twin = start(*alone.unwrapped.resets[-1])
    assert len(raw.resets) > 1


def heard(raw):
    """A checksum of the latest orders, which shows that they arrived."""
    orders = [x for x in raw.received[-1].values() if isinstance(x, tuple)] if raw.time else []
    return sum((i + 1) * (int(x) + 1) for own in orders for i, x in enumerate(own))
