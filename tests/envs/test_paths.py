"""One env gives one result: alone, wrapped and in vectors, with and without a policy."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv
from tensordict import NonTensorData, TensorDict

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.policies import networks, through_by_kind
from tests.envs.toys import Counting, Scouts, assert_same, clock

SLIPS = ("no rewards", "short observation", "float64", "nan reward")


class Squad(ParallelEnv):
    """Agent `i` sees `10 * i` plus its last action, and leaves after `lives[i]` steps."""

    metadata = {"name": "squad"}

    def __init__(self, widths=(2, 3, 2), lives=(9, 9, 9), masked=False, slips=(), infos=None):
        self.possible_agents = [f"a_{i}" for i in range(len(widths))]
        self.widths, self.lives = (dict(zip(self.possible_agents, x)) for x in (widths, lives))
        self.masked, self.slips, self.info = masked, slips, infos or {}
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(0, 99, (self.widths[agent],), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.t = list(self.possible_agents), 0
        return self._observe(dict.fromkeys(self.agents, 0)), self._infos()

    def step(self, actions):
        self.t += 1
        rewards = {a: np.nan if "nan reward" in self.slips else self.rng.random() for a in actions}
        dead = {a: self.t >= self.lives[a] for a in self.agents}
        rewards = {} if "no rewards" in self.slips else rewards
        result = self._observe(actions), rewards, dead, dict.fromkeys(dead, False), self._infos()
        self.agents = [a for a in self.agents if not dead[a]]
        return result

    def _observe(self, actions):
        short = self.t > 0 and "short observation" in self.slips
        dtype = np.float64 if "float64" in self.slips else np.float32
        return {
            a: np.full(self.widths[a] - short, 10 * int(a[2:]) + action, dtype)
            for a, action in actions.items()
        }

    def _infos(self):
        mask = {"action_mask": np.arange(5) != self.t % 5} if self.masked else {}
        return dict.fromkeys(self.agents, self.info | mask)


def squad(groups="all", **arguments):
    return ms.from_pettingzoo(Squad(**arguments), groups=groups)


def wrapped(env):
    return ms.TransformedEnv(env, ms.Transform())


WAYS = {
    "wrapped": lambda make: wrapped(make()),
    "vector": lambda make: ms.SerialEnv(1, make),
    "wrapped vector": lambda make: wrapped(ms.SerialEnv(1, make)),
    "vector of wrapped": lambda make: ms.SerialEnv(1, lambda: wrapped(make())),
}
ALL_WAYS = {"alone": lambda make: make(), **WAYS}


@st.composite
def squads(draw, slips=()):
    count = draw(st.integers(1, 4))
    each = {"min_size": count, "max_size": count}
    return {
        "widths": draw(st.lists(st.integers(2, 3), **each)),
        "lives": draw(st.lists(st.integers(1, 4), **each)),
        "masked": draw(st.booleans()),
        "groups": draw(st.sampled_from(["all", "kind"])),
        "slips": draw(st.sets(st.sampled_from(slips))) if slips else (),
    }


def replaying(env, run):
    """A policy that takes the actions of an unbatched rollout."""
    steps = iter(run.select(*env.action_keys).unbind(0))
    return lambda td: td.update(next(steps).unsqueeze(0) if td.ndim else next(steps))


def unbatched(data):
    return data[0] if data.ndim == 2 else data


@settings(max_examples=15)
@given(squads(), st.integers(0, 99))
def test_the_data_is_the_same_in_every_way(arguments, seed):
    def play(env, policy=None):
        env.set_seed(seed)
        return unbatched(env.rollout(7, policy, break_when_any_done=False))

    alone = squad(**arguments)
    expected = play(alone)
    assert_same(play(alone, alone.rand_action), expected)
    for way in WAYS.values():
        env = way(lambda: squad(**arguments))
        assert_same(play(env, replaying(env, expected)), expected)
        random = play(env)
        assert_same(play(alone, replaying(alone, random)), random)


class Untouched(ms.Transform):
    """User code that changes nothing, and then spoils the tensors that it was given."""

    def _step(self, tensordict, result):
        copy = result.clone()
        result.zero_(), tensordict.zero_()
        return copy

    def _reset(self, tensordict, result):
        return result

    def _inv_call(self, tensordict):
        return tensordict


def memories(count, alike):
    floats = ms.UnboundedContinuousTensorSpec
    return [ms.CompositeSpec(hidden=floats(2 if alike else 2 + i)) for i in range(count)]


BUILT_IN = {
    "sum": lambda _: ms.RewardSum(),
    "count": lambda _: ms.StepCounter(3),
    "frames": lambda _: ms.FrameStack(2),
    "normalize": lambda _: ms.Normalize(),
    "alike": lambda _: ms.Apply(lambda x: x.flatten(1)[:, :2]),
    "index": lambda _: ms.AgentIndex(),
    "init": lambda _: ms.InitTracker(),
    "scale": lambda _: ms.ScaleRewards(),
    "memory": lambda n: ms.TensorDictPrimer(agents=torch.stack(memories(n, True))),
    "memories": lambda n: ms.TensorDictPrimer(agents=torch.stack(memories(n, False))),
}


def by_what_it_sees(rows):
    seen = rows["observation"].flatten(1).sum(1)
    mask = rows.get("action_mask", torch.ones(len(rows), 5))
    action = (mask * (1 + (seen[:, None] + torch.arange(5)) % 3)).argmax(-1)
    entries = {"action": action, ("notes", "seen"): seen}
    return entries | ({("next", "hidden"): rows["hidden"] + 1} if "hidden" in rows else {})


@settings(max_examples=40)
@given(squads(), st.lists(st.sampled_from(list(BUILT_IN)), unique=True, max_size=4), st.data())
def test_user_code_between_built_in_parts_changes_nothing(arguments, names, data):
    names = [name for name in names if name != "memories" or "memory" not in names]
    envs, count = data.draw(st.sampled_from([None, 1, 3])), len(arguments["widths"])
    place, seed = data.draw(st.integers(0, len(names))), data.draw(st.integers(0, 99))

    def play(between=False, in_a_function=False, hooked=False):
        lives = iter([arguments["lives"], [2] * count, [5] * count])

        def make():
            return squad(**arguments | {"groups": "all", "lives": next(lives)})

        chain = [BUILT_IN[name](count) for name in names]
        if between:
            chain.insert(place, Untouched())
        env = ms.TransformedEnv(ms.SerialEnv(envs, make) if envs else make(), ms.Compose(*chain))
        team, calls = ms.TeamPolicy(env, {"agents": by_what_it_sees, "a_0": None}), []
        if hooked:
            team.register_forward_hook(lambda *_: calls.append(None))
        env.set_seed(seed)
        policy = (lambda td: team(td)) if in_a_function else team
        run = env.rollout(7, policy, break_when_any_done=False)
        assert len(calls) == (7 if hooked else 0)
        return run

    expected = play()
    for way in "between", "in_a_function", "hooked":
        assert_same(play(**{way: True}), expected)


def findings(env):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            ms.check_env_specs(env, steps=4)
            faults = []
        except ms.SpecError as error:
            faults = [(v.key, v.index, v.code) for v in error.violations]
    return sorted(faults), sorted(str(w.message).split(": ")[0].split(", ", 1)[-1] for w in caught)


@settings(max_examples=15)
@given(squads(SLIPS))
def test_the_findings_are_the_same_in_every_way(arguments):
    expected = findings(squad(**arguments))
    assert bool(expected[0]) >= bool({"short observation"} & arguments["slips"])
    for way in WAYS.values():
        assert findings(way(lambda: squad(**arguments))) == expected


@pytest.mark.parametrize("way", ALL_WAYS.values(), ids=ALL_WAYS)
def test_the_check_finds_what_a_custom_env_lacks_or_adds_in_every_way(way):
    class Sloppy(Counting):
        def _step(self, tensordict):
            result = super()._step(tensordict).exclude("reward")
            return result.update({"count": self.count.float(), "stray": self.count})

    faults, _ = findings(way(Sloppy))
    assert [(key, code) for key, _, code in faults] == [
        (("count",), "dtype"),
        (("reward",), "missing"),
        (("stray",), "undeclared"),
    ]
    assert findings(way(lambda: squad(slips=["no rewards"])))[0]


@pytest.mark.parametrize("transform", [None, ms.RewardSum, ms.StepCounter, ms.Consolidate])
@pytest.mark.parametrize("envs", [None, 2])
def test_a_policy_step_builds_as_many_tensordicts_for_512_agents_as_for_8(
    transform, envs, monkeypatch
):
    monkeypatch.setattr("marlspec.data.values.is_compiling", lambda: True)  # Takes no short cut.
    built = []
    for name in ("__init__", "_new_unsafe"):
        original = getattr(TensorDict, name)

        def counting(*args, original=original, **kwargs):
            built.append(None)
            return original(*args, **kwargs)

        monkeypatch.setattr(
            TensorDict, name, counting if name == "__init__" else staticmethod(counting)
        )

    def per_step(agents):
        def make():
            return ms.from_pettingzoo(IdleEnv(agents))

        env = make() if envs is None else ms.SerialEnv(envs, make)
        env = env if transform is None else ms.TransformedEnv(env, transform())
        policy, counts = through_by_kind(env, networks()), []
        env.rollout(4, lambda td: counts.append(len(built)) or policy(td))
        return counts[3] - counts[2]

    assert 0 < per_step(8) == per_step(512)


def test_infos_are_matched_by_key():
    infos = iter([{"hp": 100, "ammo": 7}, {"ammo": 7, "hp": 100}])
    env = ms.SerialEnv(2, lambda: ms.from_pettingzoo(Squad(infos=next(infos)), info=True))
    assert env.rollout(2)["next", "agents", "info", "hp"].unique().tolist() == [100]


def narrowed(env):
    env.action_spec["agents"].unbind(-1)[2]["action"] = ms.DiscreteTensorSpec(2, env.batch_size)
    return env


@pytest.mark.parametrize(
    "make",
    [
        *(lambda way=way: way(lambda: narrowed(squad())) for way in ALL_WAYS.values()),
        lambda: narrowed(ms.SerialEnv(1, squad)),
    ],
    ids=[*ALL_WAYS, "the vector's own"],
)
def test_an_edit_to_a_spec_holds(make):
    env = make()
    run = unbatched(env.rollout(40, break_when_any_done=False))
    assert run["agents", "action"].amax(0).tolist() == [4, 4, 1]
    for i, (before, after) in enumerate(
        zip(run["agents"].unbind(1), run["next", "agents"].unbind(1))
    ):
        assert after["observation"][:, 0].equal(10.0 * i + before["action"])
    current = env.rand_action(env.reset())
    current["agents", "action"] = torch.full((*env.batch_size, 3), 3)
    with pytest.raises(RuntimeError, match=r"agent 'a_2', key 'action': .* in \[0, 1\], found 3"):
        env.step(current)


@pytest.mark.parametrize(
    ("role", "key", "leaf", "message"),
    [
        ("action", "action", ms.DiscreteTensorSpec(6), "found 5"),
        ("action", "action", ms.BoundedTensorSpec(0, 1, ()), "expected dtype float32"),
        ("observation", "observation", ms.BoundedTensorSpec(0, 99, 4), r"shape \(4,\)"),
        ("observation", "smell", ms.BoundedTensorSpec(0, 1), "missing"),
    ],
)
def test_an_edit_that_the_raw_env_cannot_serve_is_refused(role, key, leaf, message):
    env = squad()
    env.rollout(2)
    getattr(env, f"full_{role}_spec")["agents"][0][key] = leaf
    with pytest.raises(ms.SpecError, match=f"(?s)can't serve.*member 0.*{key}.*{message}"):
        env.rollout(2)


def test_an_edit_to_a_wrapper_that_its_data_belies_is_refused():
    env = wrapped(squad())
    env.observation_spec["agents"][0]["observation"] = ms.BoundedTensorSpec(0, 50, 2)
    env.reset()
    env.observation_spec["agents"][0]["observation"] = ms.BoundedTensorSpec(0, 50, 4)
    with pytest.raises(ms.SpecError, match=r"(?s)can't serve.*member 0.*shape \(4,\)"):
        env.reset()


@pytest.mark.parametrize("way", ALL_WAYS.values(), ids=ALL_WAYS)
def test_a_result_that_is_deleted_from_the_specs_is_left_out(way):
    env = way(squad)
    del env.observation_spec["agents", "observed"]
    assert "observed" not in env.rollout(2)["next", "agents"].keys()


def test_a_wrapper_leaves_out_one_agents_result_but_not_what_a_transform_reads():
    env = ms.TransformedEnv(squad(), ms.RewardSum())
    del env.observation_spec["agents"][0]["observation"]
    agents = env.rollout(2)["next", "agents"].unbind(1)
    assert ["observation" in agent.keys() for agent in agents] == [False, True, True]
    del env.observation_spec["agents"][2]["episode_reward"]
    with pytest.raises(ms.SpecError, match="member 2.*episode_reward.*a transform reads it"):
        env.reset()


def test_an_inner_env_still_reads_the_observation_that_a_wrapper_leaves_out():
    class Countdown(ms.EnvBase):
        def __init__(self):
            super().__init__()
            self.observation_spec = {"left": ms.DiscreteTensorSpec(4)}

        def _reset(self, tensordict=None):
            return {"left": 3}

        def _step(self, tensordict):
            left = tensordict["left"] - 1
            return {"left": left, "reward": torch.ones(1), "done": (left == 0).reshape(1)}

        def _set_seed(self, seed):
            pass

    env = wrapped(Countdown())
    del env.observation_spec["left"]
    run = env.rollout(9)
    assert len(run) == 3 and "left" not in run["next"].keys()


@pytest.mark.parametrize("way", ALL_WAYS.values(), ids=ALL_WAYS)
@pytest.mark.parametrize("method", ["step", "_step"])
def test_a_subclass_steps_in_every_way(way, method):
    def scaled(self, tensordict):
        result = getattr(Counting, method)(self, tensordict)
        result.get("next", result)["reward"] *= 10
        return result

    env = way(type("Scaled", (Counting,), {method: scaled}))
    assert env.rollout(3)["next", "reward"].flatten().tolist() == [10, 20, 30]


def test_a_subclass_of_a_vector_and_a_patched_adapter_step_in_a_random_rollout():
    class Silent(ms.SerialEnv):
        def _step(self, tensordict):
            return super()._step(tensordict).set(("agents", "reward"), torch.zeros(2, 3, 1))

    def patched():
        env = squad()
        step = env.step
        env.step = lambda td: step(td).set(("next", "agents", "reward"), torch.zeros(3, 1))
        return env

    for env in Silent(2, squad), ms.SerialEnv(2, patched):
        assert not env.rollout(3)["next", "agents", "reward"].any()


@pytest.mark.parametrize("base", [ms.Compose, ms.StepCounter, ms.Normalize])
def test_a_built_in_transform_has_no_subclasses(base):
    with pytest.raises(TypeError, match="Mine can't subclass a built-in transform.*Compose"):

        class Mine(base):
            pass


def test_the_verbs_of_a_leaf_subclass_run_in_composites_and_stacks():
    class Multiple(ms.DiscreteTensorSpec):
        def __init__(self, of):
            super().__init__(100)
            self.of = of

        def is_in(self, x):
            return super().is_in(x) and not (x % self.of).any()

        def rand(self, shape=()):
            return super().rand(shape) // self.of * self.of

    team = torch.stack([ms.CompositeSpec(x=Multiple(of)) for of in (2, 3, 2)])
    assert team.kinds == ((0, 2), (1,))
    assert team.is_in(team.rand(20))
    (fault,) = team.violations(team.encode({"x": [2, 2, 2]}))
    assert (fault.index, fault.key) == ((1,), ("x",))
    assert not team[0].is_in(team[0].one())


def test_a_restart_in_a_vector_gets_its_state():
    class Levelled(Counting):
        def __init__(self):
            super().__init__(limit=2)
            self.state_spec = {"level": ms.UnboundedDiscreteTensorSpec(1)}

        def _reset(self, tensordict=None):
            level = torch.tensor([0]) if tensordict is None else tensordict["level"] + 1
            return super()._reset().set("level", level)

    env = ms.SerialEnv(2, Levelled)
    levels = env.rollout(6, break_when_any_done=False)["level"]
    assert levels[0].flatten().tolist() == [0, 0, 1, 1, 2, 2]


def test_a_vector_may_mix_adapted_and_other_envs():
    makers = iter([squad, lambda: wrapped(squad()), squad])
    mixed, plain = ms.SerialEnv(3, lambda: next(makers)()), ms.SerialEnv(3, squad)
    for env in mixed, plain:
        env.set_seed(0)
    assert_same(mixed.rollout(4), plain.rollout(4))


def test_steps_without_an_input_go_on_from_the_latest():
    env = ms.TransformedEnv(squad(), ms.Compose(ms.StepCounter(), ms.RewardSum()))
    env.reset()
    steps = [env.rand_step(), env.rand_step(), env.step(env.rand_action())]
    assert [step["next", "step_count"].item() for step in steps] == [1, 2, 3]
    earned = sum(step["next", "agents", "reward"] for step in steps)
    assert steps[-1]["next", "agents", "episode_reward"].allclose(earned)
    env = Scouts(limit=20)
    env.reset()
    assert [env.rand_step()["agents"][1]["action"].item() for _ in range(6)] == [0, 1, 2] * 2


def primed():
    return ms.TransformedEnv(squad(), ms.TensorDictPrimer(h=ms.UnboundedContinuousTensorSpec(1)))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_primer_follows_a_loop_that_updates_its_tensordict(in_place):
    env, seen, stored = primed(), [], []
    td = env.reset()
    for _ in range(4):
        td["h"] = td["h"].add_(1) if in_place else td["h"] + 1
        stored.append(env.rand_step(td).copy())
        td.update(env.step_mdp(td))
        seen.append(td["h"].item())
    assert seen == [1, 2, 3, 4]
    assert [(s["h"].item(), s["next", "h"].item()) for s in stored] == [(n, n) for n in seen]


def test_a_primer_tells_a_left_over_next_from_a_policys_by_its_values():
    env = primed()
    td = env.rand_step(env.reset()).clone()
    td["h"] += 1
    assert env.rand_step(td)["next", "h"].item() == 1
    td["next", "h"] += 5
    assert env.rand_step(td)["next", "h"].item() == 6


def test_a_rollout_goes_on_from_the_next_of_a_whole_step():
    env = clock()
    later = env.rollout(2, auto_reset=False, tensordict=env.rollout(3)[-1])
    assert later["agents"][:, 0]["observation"][:, 0].tolist() == [3, 4]


@pytest.mark.parametrize("way", ALL_WAYS.values(), ids=ALL_WAYS)
@pytest.mark.parametrize("contiguous", [True, False])
def test_an_object_that_changes_is_recorded_as_it_was(way, contiguous):
    class Diary(Counting):
        def __init__(self):
            super().__init__()
            self.observation_spec["page"], self.page = ms.NonTensorSpec(()), {"t": 0}

        def _reset(self, tensordict=None):
            return super()._reset().set("page", NonTensorData(self.page)).to("cpu")

        def _step(self, tensordict):
            self.page["t"] += 1
            return super()._step(tensordict).set("page", NonTensorData(self.page)).to("cpu")

    env, notes = way(Diary), {"t": 0}

    def policy(td):
        notes["t"] += 1
        return env.rand_action(td.set("notes", NonTensorData(notes, batch_size=td.batch_size)))

    run = unbatched(env.rollout(3, policy, return_contiguous=contiguous))
    assert list(run["notes"]) == list(run["next", "page"]) == [{"t": 1}, {"t": 2}, {"t": 3}]


def test_a_partial_reset_of_dynamic_envs_leaves_no_reward():
    env = ms.TransformedEnv(ms.SerialEnv(2, lambda: Scouts(dynamic=True)), ms.StepCounter())
    current = env.step_mdp(env.rand_step(env.reset()))
    result = env.reset(current.set("_reset", torch.tensor([[True], [False]])))
    assert result["step_count"].flatten().tolist() == [0, 1]
    assert all("reward" not in own["agents"].keys() for own in result.unbind(0))


def test_a_view_of_a_batched_spec_points_to_agent_spec():
    env = ms.SerialEnv(2, squad)
    with pytest.raises(ms.SpecError, match=r"agent_spec\(\)"):
        ms.ByKind(env.full_action_spec["agents"])(env.rollout(3)["agents"])


def test_a_rollout_pickles_at_about_its_size():
    run = ms.from_pettingzoo(IdleEnv(64)).rollout(100)
    dense = ms.from_pettingzoo(IdleEnv(64), groups="kind").rollout(100)
    assert len(pickle.dumps(run)) < 1.5 * dense.bytes()


def test_what_torchrl_allows_of_specs():
    leaf = ms.UnboundedContinuousTensorSpec(1)
    team = torch.stack([ms.CompositeSpec(a=leaf), ms.CompositeSpec(b=leaf, device="cpu")])
    assert team.rand().device == team.device == torch.device("cpu")
    spec = ms.CompositeSpec(a={}).lock_()
    assert ("a",) in spec.keys() and ("b",) not in spec.keys()
    spec["a", "b"] = leaf
    assert spec["a", "b"].encode(0.5).tolist() == [0.5]
    with pytest.raises(RuntimeError, match="locked"):
        spec["c", "b"] = leaf
