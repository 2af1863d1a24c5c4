import io
import random
import sys
from itertools import islice

import numpy as np
import pytest
import torch
import vmas
from tensordict import TensorDict, assert_close
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

import marlspec as ms
from marlspec.data.group_stack import GroupStack

SCENARIOS = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
# At their default sizes these three take as long as all the others together, several times over.
SMALLER = {
    "sampling": {"grid_spacing": 0.5},
    "road_traffic": {"n_agents": 3},
    "pollock": {"n_agents": 3, "n_lines": 2, "n_boxes": 2},
}
SPEAKER = "simple_speaker_listener"
DISCRETE = {"continuous_actions": False}
MULTI = {**DISCRETE, "multidiscrete_actions": True}
SEEDER = vmas.make_env("simple", 1)  # All raw envs share the stream that this one seeds.
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Race(BaseScenario):
    """Env i ends after i + 1 steps. It draws from all three generators, in every step."""

    def make_world(self, batch_dim, device, masked=False, names=("a", "b", "c"), fault=None):
        self.masked, self.fault = masked, fault
        self.time = torch.zeros(batch_dim, device=device)
        world = World(batch_dim, device)
        for name in names:
            world.add_agent(Agent(name, collide=False))
        return world

    def reset_world_at(self, env_index=None):
        self.time[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.time += 1

    def observation(self, agent):
        noise = torch.rand_like(self.time) + np.random.rand() + random.random()
        if self.fault == "raise" and self.time.any():
            raise ZeroDivisionError
        width = 1 + (agent.name == "b") + (self.fault == "shape" and bool(self.time.any()))
        seen = {"time": self.time.long()[:, None], "deep": {"noise": noise.repeat(width, 1).T}}
        if not self.masked:
            return seen
        legal = torch.arange(9) % 2 == self.time[:, None] % 2
        return {"observation": seen, "action_mask": legal}

    def reward(self, agent):
        return self.time.double() * 10

    def done(self):
        return self.time > torch.arange(len(self.time), device=self.time.device)

    def info(self, agent):
        late = {"late": self.time} if self.fault == "late" and self.time.any() else {}
        return {"clock": {"time": self.time}, "first": self.time == 0} | late


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def run_beside_raw(scenario, steps, groups="all", device="cpu", **arguments):
    env = ms.from_vmas(scenario, 2, groups=groups, info=True, device=device, **arguments)
    env.set_seed(5)
    data = env.rollout(steps, break_when_any_done=False)
    # The same world, which the adapter draws with this seed.
    SEEDER.seed(0)
    raw = vmas.make_env(scenario, 2, device, terminated_truncated=True, **arguments)
    names = [agent.name for agent in raw.agents]
    assert sorted(name for ids in env.groups.values() for name in ids) == sorted(names)
    observations, infos = raw.reset(seed=5, return_info=True)
    for step in data.unbind(1):
        before, after = env.by_agent(step), env.by_agent(step["next"])
        for name, observation in zip(names, observations):
            same(before[name]["observation"], observation.float())
        actions = [before[name]["action"].clone() for name in names]
        observations, rewards, terminated, truncated, infos = raw.step(actions)
        done = terminated | truncated
        for name, observation, reward, info in zip(names, observations, rewards, infos):
            same(after[name]["observation"], observation.float())
            same(after[name]["reward"], reward.float().reshape(2, 1))
            same(after[name]["present"], ~done)
            for key, value in info.items():
                same(after[name]["info", key].flatten().double(), value.flatten().double())
        for own in (step["next"], *after.values()):
            for key, flag in ("terminated", terminated), ("truncated", truncated), ("done", done):
                same(own[key], flag[:, None])
        if done.all():
            observations, infos = raw.reset(return_info=True)
        elif done.any():
            fresh, _ = raw.reset_at(int(done.nonzero()), return_info=True)
            observations = [torch.where(done[:, None], *pair) for pair in zip(fresh, observations)]
    return data


@pytest.mark.filterwarnings("ignore:Force limits not specified")
@pytest.mark.parametrize("continuous", [True, False], ids=["continuous", "discrete"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_scenario_gives_the_raw_values(scenario, continuous):
    run_beside_raw(scenario, 2, continuous_actions=continuous, **SMALLER.get(scenario, {}))


@pytest.mark.parametrize(
    ("groups", "arguments"),
    [("all", MULTI), ("kind", {}), ("name", DISCRETE), ("agent", MULTI)],
)
def test_each_form_of_groups_through_a_restart(groups, arguments):
    data = run_beside_raw("simple_adversary", 3, groups, max_steps=2, **arguments)
    assert data["next", "truncated"].flatten().tolist() == [False, True, False] * 2


def test_the_layout_is_pettingzoos_and_lazy_groups_are_held_by_kind():
    env = ms.from_vmas(SPEAKER, 3, max_steps=2, **DISCRETE)
    ours, theirs = env.rollout(2), ms.from_pettingzoo(f"mpe2.{SPEAKER}_v4").rollout(2)
    assert type(ours["agents"]) is GroupStack
    assert type(env.rand_step(env.reset())["next", "agents"]) is GroupStack
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    assert ours["agents"].batch_size == (3, 2, 2)
    ms.check_env_specs(env, steps=3)


@pytest.mark.parametrize("groups", ["all", "kind", {"x": ["c", "b"], "y": ["a"]}])
def test_single_envs_restart(groups):
    env = ms.from_vmas(Race(), 3, groups=groups, info=True)
    data = env.rollout(4, break_when_any_done=False)
    times = [[1, 1, 1, 1], [1, 2, 1, 2], [1, 2, 3, 1]]
    for name, own in env.by_agent(data["next"]).items():
        assert own["observation", "time"][..., 0].tolist() == times
        assert own["observation", "deep", "noise"].shape[-1] == 1 + (name == "b")
        assert (
            (own["reward"][..., 0] / 10).tolist() == own["info", "clock", "time"].tolist() == times
        )
    for own in env.by_agent(data).values():
        assert (own["observation", "time"][..., 0] + 1).tolist() == times
        assert own["mask"].all() and not own["done"].any()
    ms.check_env_specs(env, steps=4)


def test_finished_envs_can_rest_and_running_ones_cant():
    env = ms.from_vmas(Race(), 3)
    current, seen = env.reset(), []
    for _ in range(3):
        step = env.rand_step(current.set("_step", ~current["done"]))
        own, current = env.by_agent(step["next"])["a"], env.step_mdp(step)
        seen.append(
            (own["observation", "time"].flatten().tolist(), own["reward"].flatten().tolist())
        )
    assert seen == [([1, 1, 1], [10, 10, 10]), ([1, 2, 2], [0, 20, 20]), ([1, 2, 3], [0, 0, 30])]
    assert current["done"].all()
    with pytest.raises(NotImplementedError, match="env 1 is to rest within its episode"):
        env.rand_step(env.reset().set("_step", torch.tensor([True, False, True])))


def test_an_ended_env_must_be_reset():
    env = ms.from_vmas(Race(), 3)
    only = lambda i: TensorDict({"_reset": torch.arange(3)[:, None] == i}, [3])  # noqa: E731
    with pytest.raises(RuntimeError, match="call reset"):
        env.rand_step()
    with pytest.raises(RuntimeError, match="part of a batch"):
        env.reset(only(0))
    env.rand_step(env.reset())
    assert env.reset(only(2))["done"].flatten().tolist() == [True, False, False]
    with pytest.raises(RuntimeError, match="episode in env 0 has ended"):
        env.rand_step()
    env.rand_step(env.reset(only(0)))


def global_states():
    shared = vmas.simulator.environment.Environment.vmas_random_state
    numpy = np.random.get_state()
    return [
        *(torch.get_rng_state().tolist(), numpy[1].tolist(), numpy[2], random.getstate()),
        *(shared[0].tolist(), shared[1][2], shared[2]),
    ]


def test_a_stream_neither_disturbs_nor_is_disturbed():
    env, other, raw = ms.from_vmas(Race(), 3), ms.from_vmas(Race(), 3), vmas.make_env(Race(), 3)
    before = global_states()
    env.set_seed(1)
    alone = env.rollout(4, break_when_any_done=False)
    assert global_states() == before

    def disturbing(data):
        other.reset(seed=9), raw.reset(seed=9), torch.rand(1), np.random.rand(), random.random()
        return env.rand_action(data)

    env.set_seed(1)
    assert_close(env.rollout(4, disturbing, break_when_any_done=False), alone)


def test_unseeded_envs_differ_and_a_seed_argument_seeds():
    first, second = (ms.from_vmas("simple", 1).reset()["agents", "observation"] for _ in range(2))
    assert (first != second).any()
    for seed in 4, np.int64(4), torch.tensor(4):
        seeded = ms.from_vmas("simple", 1, seed=seed).reset()["agents", "observation"]
        same(seeded[:, 0], vmas.make_env("simple", 1).reset(seed=4)[0])


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [("raise", ZeroDivisionError, None), ("shape", ms.SpecError, r"agent 'a'.*noise.*\(2, 1\)")],
)
def test_a_failed_step_leaves_the_global_generators_and_asks_for_a_reset(fault, error, text):
    env = ms.from_vmas(Race(), 2, fault=fault)
    before = global_states()
    with pytest.raises(error, match=text):
        env.rollout(1)
    assert global_states() == before
    with pytest.raises(RuntimeError, match="call reset"):
        env.rand_step()


def test_a_checkpoint_carries_the_stream():
    env, twin = ms.from_vmas(Race(), 2), ms.from_vmas(Race(), 2)
    env.set_seed(2**63)
    env.rollout(2)
    file = io.BytesIO()
    torch.save(env.state_dict(), file)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(*(each.rollout(3, break_when_any_done=False) for each in (env, twin)))


@pytest.mark.parametrize("scenario", ["simple_spread", SPEAKER])
def test_gradients_are_the_raw_envs(scenario):
    env, raw = ms.from_vmas(scenario, 2), vmas.make_env(scenario, 2, grad_enabled=True)
    weight = torch.tensor(0.3, requires_grad=True)

    def policy(data):
        return data.update(env.full_action_spec.one().apply(lambda ones: ones * weight))

    env.set_seed(0)
    (ours,) = torch.autograd.grad(env.rollout(3, policy)["next", "agents", "reward"].sum(), weight)
    raw.reset(seed=0)
    steps = [raw.step([torch.ones(2, *s.shape) * weight for s in raw.action_space]) for _ in "123"]
    (theirs,) = torch.autograd.grad(sum(sum(step[1]).sum() for step in steps), weight)
    assert ours != 0
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("wrapped", [False, True])
def test_each_batch_and_each_episode_has_a_graph_of_its_own(wrapped):
    env, weight = ms.from_vmas("navigation", 2, n_agents=2), torch.tensor(0.3, requires_grad=True)
    if wrapped:
        env = ms.TransformedEnv(env, ms.Compose(ms.FrameStack(3), ms.RewardSum()))

    def policy(data):
        return data.set(("agents", "action"), torch.ones(2, 2, 2) * weight)

    for data in [*islice(env.batches(2, policy), 2), env.rollout(2, policy)]:
        after = data["next", "agents"]
        (gradient,) = torch.autograd.grad(
            after["reward"].sum() + after["observation"].sum(), weight
        )
        assert gradient != 0


@pytest.mark.parametrize("groups", ["all", "agent"])
@pytest.mark.parametrize(
    ("arguments", "action", "problem"),
    [
        ({}, [[0, 0], [0, 1.5]], r"env 1, WHO: expected a value in \[-1, 1\], found 1.5 at \[1\]"),
        ({}, [[torch.nan, 0], [0, 0]], "env 0, WHO: expected a number, found nan"),
        ({"clamp_actions": True}, [[9, 0], [torch.nan, 0]], "env 1, WHO: expected a number"),
        ({}, [[0.0] * 3] * 2, r"WHO: expected shape \(2,\), found \(3,\)"),
        ({}, None, "WHO: expected an action, found it missing"),
        (DISCRETE, [0, 9], r"env 1, WHO: expected an integer in \[0, 8\], found 9"),
        (DISCRETE, [0.5, 0], r"env 0, WHO: expected an integer in \[0, 8\], found 0.5"),
        (DISCRETE, [1j, 0], "WHO: expected real numbers"),
        (MULTI, [[0, 0], [-1, 0]], r"env 1, WHO: expected an integer in \[0, 2\], found -1"),
    ],
)
def test_a_bad_action_names_its_agent_and_changes_nothing(groups, arguments, action, problem):
    env = ms.from_vmas(SPEAKER, 2, groups=groups, **arguments)
    data = env.rand_action(env.reset())
    listener = data["agents"].unbind(1)[1] if groups == "all" else data["listener_0"]
    del listener["action"]
    if action is not None:
        listener["action"] = (
            torch.tensor(action) if groups == "all" else torch.tensor(action)[:, None]
        )
    with pytest.raises(
        ms.SpecError, match=problem.replace("WHO", "agent 'listener_0', key 'action'")
    ):
        env.step(data)
    assert not env.unwrapped.steps.any()
    env.rand_step()


def test_a_dense_group_names_the_agent_and_the_env():
    env = ms.from_vmas("simple_spread", 3, **DISCRETE)
    actions = torch.zeros(3, 3, dtype=torch.int64)
    actions[0, 2] = 11
    with pytest.raises(ms.SpecError, match="env 0, agent 'agent_2'"):
        env.step(env.reset().set(("agents", "action"), actions))


def test_masks_in_observations_are_obeyed():
    env = ms.from_vmas(Race(), 3, masked=True, **DISCRETE)
    data = env.rollout(5, break_when_any_done=False)["agents"]
    assert (data["action"] % 2 == data["observation", "time"][..., 0] % 2).all()
    with pytest.raises(ms.SpecError, match="env 0, agent 'a'.*action_mask allows, found 1"):
        env.step(env.reset().update(env.full_action_spec.one()))


def test_edits_hold_or_are_refused():
    env = ms.from_vmas(Race(), 4, **DISCRETE)
    env.action_spec["agents"].unbind(1)[2]["action"] = ms.DiscreteTensorSpec(2, (4,))
    del env.observation_spec["agents", "observed"]
    data = env.rollout(30, break_when_any_done=False)
    assert data["agents", "action"].amax((0, 1)).tolist()[1:] == [8, 1]
    assert "observed" not in data["next", "agents"]
    with pytest.raises(ms.SpecError, match=r"agent 'c'.*\[0, 1\], found 2"):
        env.step(env.reset().set(("agents", "action"), torch.full((4, 3), 2)))
    env.observation_spec["more"] = ms.DiscreteTensorSpec(2, (4,))
    with pytest.raises(ms.SpecError, match="can't serve"):
        env.reset()


def test_wider_float_actions_need_vmas_to_clamp():
    envs = [ms.from_vmas("simple", 2, clamp_actions=clamps) for clamps in (True, False)]
    for env in envs:
        env.action_spec["agents", "action"] = ms.BoundedTensorSpec(-9, 9, (2, 1, 2))
    assert envs[0].rollout(3)["agents", "action"].abs().max() > 1
    with pytest.raises(ms.SpecError, match="agent 'agent_0'.*can't serve.*clamp_actions"):
        envs[1].rollout(3)


def test_a_primer_and_transforms_work_on_it():
    hidden = torch.stack(
        [ms.CompositeSpec(h=ms.UnboundedContinuousTensorSpec(n)) for n in (1, 2, 2)]
    )
    primer = ms.TensorDictPrimer({"agents": hidden})
    env = ms.TransformedEnv(ms.from_vmas("simple_spread", 2), ms.Compose(primer, ms.StepCounter(2)))
    data = env.rollout(3, break_when_any_done=False)
    assert data["next", "done"][0].flatten().tolist() == [False, True, False]


def test_infos_that_are_asked_for_and_those_that_come_late():
    wanted = ms.CompositeSpec(late=ms.UnboundedContinuousTensorSpec(1))
    data = ms.from_vmas(Race(), 2, info=wanted, fault="late").rollout(1)
    assert set(data["agents", "info"].keys()) == {"late", "_late"}
    assert (data["agents", "info", "late"] == 0).all()
    assert (data["next", "agents", "info", "late"] == 1).all()
    assert not data["agents", "info", "_late"].any()
    assert data["next", "agents", "info", "_late"].all()
    with pytest.raises(ms.SpecError, match=r"agent 'a', key \('info', 'late'\).*info=.key: spec"):
        ms.from_vmas(Race(), 2, info=True, fault="late").rollout(3)


def test_options_are_refused():
    with pytest.raises(ValueError, match="expected no options.*'level'"):
        ms.from_vmas(Race(), 2).reset(options={"level": 2})


@pytest.mark.parametrize(
    ("scenario", "arguments", "error", "text"),
    [
        ("navigaton", {}, ms.SpecError, "unknown VMAS scenario 'navigaton'.*'navigation'"),
        ("xq", {}, ms.SpecError, "VMAS has balance, "),
        (Race, {}, TypeError, "object, found the class Race"),
        (Race(), {"names": "aa"}, ms.SpecError, "2 agents .* named 'a'"),
        ("simple", {"num_envs": 0}, ValueError, "at least 1"),
        ("simple", {"wrapper": "gym"}, TypeError, "leave out wrapper"),
        ("simple", {"render_mode": "ansi"}, ValueError, "'rgb_array' or 'human'"),
    ],
)
def test_bad_arguments(scenario, arguments, error, text):
    with pytest.raises(error, match=text):
        ms.from_vmas(scenario, **{"num_envs": 1, **arguments})


def test_without_vmas_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "vmas", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[vmas\]"'):
        ms.from_vmas("simple", 1)


@cuda
def test_on_a_gpu_the_data_stays_there_and_the_stream_is_its_own():
    run_beside_raw(SPEAKER, 3, device="cuda", max_steps=2)
    env = ms.from_vmas(Race(), 3, device="cuda")
    before, runs = torch.cuda.get_rng_state(), []
    for _ in range(2):
        env.set_seed(1)
        runs.append(env.rollout(4, break_when_any_done=False))
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert runs[0]["next", "agents", "reward"].is_cuda
    assert_close(*runs)


def test_a_scenario_object_serves_only_its_latest_env():
    scenario = Race()
    first = ms.from_vmas(scenario, 3)
    current = first.reset()
    assert len(ms.from_vmas(scenario, 3).rollout(1)) == 3
    for use in first.reset, lambda: first.rand_step(current):
        with pytest.raises(RuntimeError, match="give each env a new scenario object"):
            use()


def test_from_pettingzoo_points_to_from_vmas():
    with pytest.raises(TypeError, match="from_vmas"):
        ms.from_pettingzoo(ms.from_vmas("simple", 2).unwrapped)
