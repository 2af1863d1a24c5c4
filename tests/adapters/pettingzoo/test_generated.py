"""Generated envs: any spaces, lifetimes, masks and ids, in PettingZoo's two forms and in dicts."""

import warnings
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from marlspec import Ragged, SerialEnv, Slots, check_env_specs, from_gymnasium, from_pettingzoo
from tests.adapters import dict_teams
from tests.adapters.pettingzoo import mistakes
from tests.adapters.pettingzoo.oracle import ParallelTwin, TurnTwin, play_beside, raw_action
from tests.adapters.pettingzoo.toys import BOTH_FORMS, InTurns, Role, box

sizes, starts = st.integers(1, 4), st.sampled_from([0, 0, -2, 3])
shapes = st.lists(st.integers(0, 3), max_size=2).map(tuple)
dtypes = st.sampled_from([np.float32, np.float64, np.float16, np.int32, np.uint8])
indices = st.builds(spaces.Discrete, sizes, start=starts)
leaves = st.one_of(
    indices,
    st.builds(spaces.Box, st.sampled_from([0, 1]), st.just(9), shapes, dtypes),
    st.builds(spaces.MultiBinary, sizes | st.just((2, 3))),
    st.sampled_from(
        [
            spaces.MultiDiscrete([2, 3]),
            spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[0, 1], [-1, 5]]),
            spaces.Text(3),
            spaces.Sequence(box(2)),
            spaces.Sequence(spaces.Discrete(3)),
        ]
    ),
)
keys = st.sampled_from(["x", "y", "done", "a.b", 7])
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(keys, inner, min_size=1, max_size=2).map(spaces.Dict)
    ),
    max_leaves=3,
)
id_forms = st.sampled_from(["a_{}".format, int, lambda i: ("team", i), lambda i: frozenset([i])])


@st.composite
def casts(draw, sees=any_space, does=indices | any_space):
    """Roles of a few kinds. The first is there from the start."""
    kinds = draw(st.lists(st.tuples(sees, does), min_size=1, max_size=3))
    roles = []
    for i in range(draw(st.integers(1, 4))):
        joins = draw(st.integers(0, 3)) if i else 0
        leaves = joins + draw(st.integers(1 if joins == 0 else 0, 7))
        roles.append(Role(*draw(st.sampled_from(kinds)), joins, leaves, draw(st.booleans())))
    return roles


@st.composite
def toys(draw):
    """A function that makes the env, and the arguments to adapt it with."""
    roles, slots = draw(casts()), draw(st.booleans())
    make = partial(
        draw(st.sampled_from(BOTH_FORMS)),
        *roles,
        ids=list(map(draw(id_forms), range(len(roles)))),
        masks=draw(st.sampled_from([None, "observation", "info"])),
        patient=draw(st.booleans()),
        listed=not slots,
    )
    raw = make()
    roster = [Slots(1, raw.observation_space(a), raw.action_space(a)) for a in raw.roles]
    groups = draw(st.sampled_from(["all", "all", "kind", "name", "agent"]))
    return make, {"groups": groups, "roster": roster if slots else None}


# Shrinking one of these envs takes minutes.
@settings(phases=[Phase.generate])
@given(toys(), st.integers(0, 9))
def test_any_env_is_adapted_exactly(toy, seed):
    make, arguments = toy
    env = from_pettingzoo(make(), **arguments)
    assert play_beside(env, make(), seed)["done"]
    check_env_specs(env, steps=8, seed=seed)


@pytest.mark.filterwarnings("ignore:step.*expected an observation")  # Of those who leave unseen.
@settings(phases=[Phase.generate])
@given(casts(), st.data())
def test_any_env_that_speaks_in_dicts_is_adapted_exactly(roles, data):
    make = partial(
        dict_teams.InDicts,
        *roles,
        ids=list(map(data.draw(id_forms), range(len(roles)))),
        masks=data.draw(st.sampled_from([None, "observation", "info"])),
        form=data.draw(st.sampled_from(dict_teams.SPACE_FORMS)),
        terse=data.draw(st.booleans()),
    )
    groups, seed = data.draw(st.sampled_from(["all", "kind"])), data.draw(st.integers(0, 9))
    env, raw = from_gymnasium(make(), groups=groups), make()
    dict_teams.play_beside(env, raw, raw.script, seed)
    check_env_specs(env, steps=8, seed=seed)


@settings(phases=[Phase.generate], max_examples=settings.default.max_examples // 2)
@given(toys())
def test_a_vector_hands_any_env_the_actions_of_its_policy(toy):
    make, arguments = toy
    raws, alone = [make(), make()], from_pettingzoo(make(), **arguments)
    unused = iter(raws)
    with SerialEnv(2, lambda: from_pettingzoo(next(unused), **arguments)) as env:
        env.set_seed(0)
        data = env.rollout(8, env.rand_action, break_when_any_done=False, return_contiguous=False)
    alone.reset(seed=1)
    for step in data.unbind(1):
        if alone.step(step[1].exclude("next"))["next", "done"]:
            alone.reset()
    assert len(raws[1].received) == 8
    assert data_equivalence(raws[1].received, alone.unwrapped.received, exact=True)


list_spaces = st.sampled_from(
    [
        spaces.Sequence(box(2), stack=True),
        spaces.Sequence(box(2, 3)),
        spaces.Sequence(spaces.Discrete(3, start=-1)),
        spaces.Sequence(spaces.Dict(at=box(2), sort=spaces.Discrete(4))),
        spaces.Dict(near=spaces.Sequence(box(1)), far=spaces.Sequence(box(3), stack=True)),
        spaces.Graph(box(2), box(1)),
    ]
)


def lists_in(space, value=None, key=("observation",)):
    """The key and the items of each list in a value of the space. `None` has no items."""
    match space:
        case spaces.Dict():
            for name, part in space.items():
                yield from lists_in(part, value and value[name], (*key, name))
        case spaces.Graph():
            for name in "nodes", "edges", "edge_links":
                items = getattr(value, name, None)
                yield (*key, name), [] if items is None else items.tolist()
        case spaces.Sequence(feature_space=spaces.Dict() as item):
            for name in item:
                yield (*key, name), [own[name].tolist() for own in value or ()]
        case spaces.Sequence(feature_space=item):
            items = () if value is None else value
            yield key, [(own - getattr(item, "start", 0)).tolist() for own in items]


def at_times_empty(step, _, value):
    return value[: step % 4] if type(value) in (tuple, np.ndarray) else value


@settings(phases=[Phase.generate], max_examples=settings.default.max_examples // 2)
@given(st.sampled_from(BOTH_FORMS), st.data())
def test_batches_hold_the_lists_of_any_env_and_none_for_the_unobserved(toy, data):
    does = st.sampled_from([spaces.Discrete(3), spaces.Sequence(spaces.Discrete(3))])
    roles = data.draw(casts(list_spaces, does))
    make = partial(toy, *roles, length=4, see=at_times_empty, patient=data.draw(st.booleans()))
    env, raw = from_pettingzoo(make()), make()
    env.set_seed(data.draw(st.integers(0, 9)))
    env.unwrapped.resets.clear()
    batch = next(iter(env.batches(9)))
    seeds, before, after = (seed for seed, _ in env.unwrapped.resets), [], []
    for time in range(9):
        if not time or not raw.agents:
            twin = (TurnTwin if toy is InTurns else ParallelTwin)(raw, next(seeds), None)
        before.append(twin.seen)
        own = dict(zip(raw.roles, batch[time]["agents"].unbind(0)))
        twin.step({a: raw_action(raw.action_space(a), own[a]["action"]) for a in twin.acting})
        after.append(twin.seen)
    assert raw.received == env.unwrapped.received[:9]
    for side, seen in (batch, before), (batch["next"], after):
        for (name, role), own in zip(raw.roles.items(), side["agents"].unbind(1)):
            values = (now[name][0] if name in now else None for now in seen)
            expected = [dict(lists_in(role.sees, value)) for value in values]
            for key in expected[0]:
                assert isinstance(own[key], Ragged)
                assert own[key].tolist() == [lists[key] for lists in expected]


@settings(phases=[Phase.generate], max_examples=settings.default.max_examples * 3 // 5)
@given(st.sampled_from(BOTH_FORMS), st.data())
def test_any_mix_of_mistakes_ends_in_the_documented_loops_data(toy, data):
    common = data.draw(st.lists(st.sampled_from(mistakes.IN_BOTH), unique=True), "common")
    choices = mistakes.IN_TURNS if toy is InTurns else mistakes.TOGETHER
    own = data.draw(st.lists(st.sampled_from(choices), unique=True, max_size=2), "own")
    lives = data.draw(st.lists(st.tuples(st.integers(0, 2), st.integers(2, 7)), max_size=2))
    roles = [Role(), *(Role(box(3), joins=joins, leaves=joins + stay) for joins, stay in lives)]
    hooks = {"pay": lambda step, _: step, "patient": data.draw(st.booleans())}
    ends_for_all = toy is not InTurns and data.draw(st.booleans())
    raw = mistakes.mixed(toy, *[mistakes.EndsForAll] * ends_for_all, *own, *common)(*roles, **hooks)
    # The documented loop knows no "__all__", so the twin ends in the usual way.
    twin = mistakes.mixed(toy, *own, *common)(*roles, **hooks)
    arguments = {"reset_options": {"level": 1}, "info": data.draw(st.sampled_from([None, True]))}
    with warnings.catch_warnings(action="error"):
        env = from_pettingzoo(mistakes.Duck(raw) if data.draw(st.booleans()) else raw, **arguments)
        assert play_beside(env, twin, options={"level": 1})["done"]
