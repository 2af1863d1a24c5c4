"""Lives under `RewardSum`, and keys that clash with an env's own."""

import warnings
from itertools import islice

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict, lazy_stack

import marlspec as ms
from tests.adapters.pettingzoo.toys import Role, Together, box
from tests.envs.toys import Counting, clock
from tests.transforms.worlds import Floats, Returning


@pytest.mark.parametrize("roster", [None, 2])
def test_each_life_has_its_own_sum_even_after_an_infinite_one(roster):
    def pay(time, agent):
        return -torch.inf if time == 2 else time

    raw = Returning(Role(), Role(leaves=2), pay=pay, listed=roster is None)
    env = ms.TransformedEnv(ms.from_pettingzoo(raw, roster=roster), ms.RewardSum())
    env.set_seed(5)
    sums = env.rollout(9)["next", "agents", "episode_reward"][:, 1, 0]
    assert sums.tolist() == [1, -torch.inf, -torch.inf, 4, 9, 15, 15]


class Blinking(ms.EnvBase):
    """One agent, who is away after every third step. Its flag is one tensor, written again."""

    def __init__(self):
        super().__init__()
        flag = ms.DiscreteTensorSpec(2, 1, dtype=torch.bool)
        self.observation_spec = {"agents": ms.CompositeSpec(present=flag, shape=(1,))}
        self.reward_spec = {"agents": ms.CompositeSpec(reward=Floats((1, 1)), shape=(1,))}
        self.present, self.time = flag.one(), 0

    def _reset(self, tensordict=None):
        return {"agents": TensorDict(present=self.present, batch_size=[1])}

    def _step(self, tensordict):
        self.time += 1
        self.present.fill_(self.time % 3 != 0)
        return {"agents": self._reset()["agents"].set("reward", torch.ones(1, 1))}

    def _set_seed(self, seed):
        pass


def test_an_arrival_is_seen_in_an_env_that_reuses_its_flags():
    data = ms.TransformedEnv(Blinking(), ms.RewardSum()).rollout(5)
    assert data["next", "agents", "episode_reward"].flatten().tolist() == [1, 2, 3, 1, 2]


@pytest.mark.parametrize("sizes", [(3, 3), (3, 4)])
def test_step_counter_leaves_observations_that_are_named_like_flags(sizes):
    def rollout(transform):
        names = "done", "truncated", "step_count", "reward"
        sees = [spaces.Dict(dict.fromkeys(names, spaces.Discrete(size))) for size in sizes]
        env = ms.TransformedEnv(ms.from_pettingzoo(Together(*map(Role, sees))), transform)
        env.set_seed(0)
        return env.rollout(3)["next", "agents"]

    counted = rollout(ms.Compose(ms.StepCounter(3), ms.RewardSum()))
    assert counted["truncated"][-1].all()
    assert (counted["observation"] == rollout(ms.Transform())["observation"]).all()


def grouped(name):
    return ms.from_pettingzoo(Together(), groups={name: ["a_0", "a_1"]})


def showing(**entries):
    env = Counting()
    env.observation_spec.update(entries)
    return env


@pytest.mark.parametrize(
    ("make", "transform", "message"),
    [
        (lambda: grouped("step_count"), ms.StepCounter(), "'step_count', which is a group"),
        (lambda: showing(episode_reward={"x": Floats(1)}), ms.RewardSum(), "'episode_reward'"),
        (clock, ms.TensorDictPrimer(agents=Floats(2)), "'agents'.*leaf can't replace"),
        (Counting, ms.TensorDictPrimer(count={"x": Floats(1)}), "'count' is a leaf"),
    ],
)
def test_a_key_that_cannot_be_taken_over_is_refused(make, transform, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.TransformedEnv(make(), transform)


@pytest.mark.parametrize(
    ("entries", "transform", "message"),
    [
        ({"step_count": Floats(1)}, ms.StepCounter(), "'step_count' as int64.*own float32"),
        ({"step_count": {"x": Floats(1)}}, ms.StepCounter(), "'step_count'.*nested"),
        ({"episode_reward": Floats(3)}, ms.RewardSum(), r"'episode_reward'.*\(1,\).*\(3,\)"),
        ({}, ms.TensorDictPrimer(count=Floats(1)), "'count' as float32.*own int64"),
    ],
)
def test_an_entry_of_another_form_is_not_replaced(entries, transform, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.TransformedEnv(showing(**entries), transform)


class Adds(ms.Transform):
    """Shows a constant, as an env's own observation."""

    def __init__(self, key, value):
        self.key, self.value = key, torch.tensor([value])

    def transform_observation_spec(self, spec):
        return spec.set(self.key, ms.UnboundedContinuousTensorSpec(1, dtype=self.value.dtype))

    def _step(self, tensordict, result):
        return result.set(self.key, self.value)

    _reset = _step


@pytest.mark.parametrize(
    ("key", "value", "transform"),
    [
        ("step_count", 50, ms.StepCounter),
        ("step_count", 0, ms.StepCounter),
        ("episode_reward", 0.0, ms.RewardSum),
        ("is_init", False, ms.InitTracker),
    ],
)
def test_an_entry_with_other_values_is_not_replaced(key, value, transform):
    env = ms.TransformedEnv(Counting(), ms.Compose(Adds(key, value), transform()))
    with pytest.raises(ms.SpecError, match=f"'{key}' as .* the env's own {value}: rename"):
        env.rollout(2)


def test_the_same_transforms_may_be_inside_and_around_envs_that_restart_or_rest():
    def counted(env):
        return ms.TransformedEnv(
            env, ms.Compose(ms.StepCounter(), ms.RewardSum(), ms.InitTracker())
        )

    limits = iter([2, 3])
    env = counted(ms.SerialEnv(2, lambda: counted(Counting(next(limits)))))
    counts = env.rollout(4, break_when_any_done=False)["next", "step_count"]
    assert counts[..., 0].tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    resting = env.reset().set("_step", torch.tensor([[True], [False]]))
    assert env.rand_step(resting)["next", "step_count"].tolist() == [[1], [0]]


class Shift(ms.EnvBase):
    """The root pays `first`, and then 1. Agent 1 lives in steps 2 to 4, and again from step 6."""

    def __init__(self, first, widths):
        super().__init__()
        self.first, flag = first, ms.DiscreteTensorSpec(2, (), dtype=torch.bool)
        self.observation_spec = {"agents": ms.CompositeSpec(present=flag.expand(2), shape=(2,))}
        self.action_spec = {
            "agents": torch.stack([ms.CompositeSpec(action=Floats(n)) for n in widths])
        }

    def _reset(self, tensordict=None):
        self.time = 0
        return self._shown()

    def _step(self, tensordict):
        self.time += 1
        reward = torch.tensor([self.first if self.time == 1 else 1.0])
        return self._shown().update({"reward": reward, "done": torch.tensor([self.time == 7])})

    def _shown(self):
        present = torch.tensor([True, self.time in (2, 3, 6, 7)])
        return TensorDict(agents=TensorDict(present=present, batch_size=[2]))

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("widths", [(1, 1), (1, 2)])
@pytest.mark.parametrize("first", [100.0, 1e9, torch.nan])
def test_the_roots_reward_goes_to_those_who_are_present(first, widths):
    env = ms.TransformedEnv(ms.SerialEnv(2, lambda: Shift(first, widths)), ms.RewardSum())
    batches = list(islice(env.batches(3), 3))
    after = torch.cat(batches, 1)["next"]
    sums = after["agents", "episode_reward"]
    assert sums[1, :, 1, 0].tolist() == [0, 1, 2, 3, 3, 1, 2, 0, 1]
    torch.testing.assert_close(sums[:, :, 0], after["episode_reward"], equal_nan=True)
    assert [ms.episode_returns(batch)[1].tolist() for batch in batches] == [[], [3, 3], [2, 2]]


def test_an_agent_with_a_reward_of_its_own_sums_that_one():
    class Tipped(Shift):
        def _step(self, tensordict):
            result = super()._step(tensordict)
            result["agents"] = lazy_stack(result["agents"].unbind(0))
            result["agents"][0]["reward"] = torch.tensor([5.0, 6.0])
            return result

    inner = Tipped(1.0, (1, 2))
    inner.reward_spec = {
        "reward": Floats(1),
        "agents": torch.stack([ms.CompositeSpec(reward=Floats(2)), ms.CompositeSpec()]),
    }
    last = ms.TransformedEnv(inner, ms.RewardSum()).rollout(3)["next", "agents"][-1]
    assert [agent["episode_reward"].tolist() for agent in last.unbind(0)] == [[15, 18], [2]]


def test_a_transform_may_be_used_twice_and_an_existing_key_may_be_primed():
    def counted(env, limit):
        return ms.TransformedEnv(env, ms.Compose(ms.StepCounter(limit), ms.RewardSum()))

    stack = torch.stack([ms.CompositeSpec(observation=Floats(2), h=Floats(n)) for n in (1, 2)])
    primer = ms.TensorDictPrimer(count=ms.UnboundedDiscreteTensorSpec(1), default_value=7)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        twice = counted(ms.SerialEnv(1, lambda: counted(Counting(9), 5)), 3).rollout(9)["next"]
        primed = ms.TransformedEnv(Counting(), primer).rollout(9)
        ms.TransformedEnv(counted(clock(width=2), 3), ms.TensorDictPrimer(agents=stack))
    assert twice["step_count"].flatten().tolist() == [1, 2, 3]
    assert twice["episode_reward"].flatten().tolist() == [1, 3, 6]
    assert primed["count"].flatten().tolist() == [7, 1, 2]


def remembering(env, **arguments):
    """The agents' memories in a run whose policy raises them by 1 in each step."""
    count = len(env.groups["agents"])
    memory = ms.CompositeSpec(hidden=Floats((count, 1)), shape=(count,))
    env = ms.TransformedEnv(env, ms.TensorDictPrimer(agents=memory, **arguments))

    def policy(data):
        data["next", "agents"] = data["agents"].select("hidden").apply(lambda hidden: hidden + 1)
        return env.rand_action(data)

    env.set_seed(5)
    return env.rollout(6, policy)["next", "agents", "hidden"][..., 0].T.tolist()


@pytest.mark.parametrize(("roster", "sees"), [(None, 2), (None, 3), (2, 2)])
def test_a_primer_starts_afresh_with_each_life(roster, sees):
    def make():
        raw = Returning(Role(), Role(box(sees), leaves=2), listed=roster is None)
        return ms.from_pettingzoo(raw, roster=roster)

    carried = [1, 2, 3, 4, 5, 6]
    assert remembering(make()) == [carried, [1, 2, 3, 0, 1, 2]]
    assert remembering(make(), each_life=False) == [carried, carried]


def test_a_primed_list_starts_afresh_with_each_life():
    trail = ms.CompositeSpec(trail=Floats((2, -1)), shape=(2,))
    env = ms.TransformedEnv(Shift(1.0, (1, 1)), ms.TensorDictPrimer(agents=trail))

    def policy(data):
        longer = [torch.cat([own, own[-1:] + 1]) for own in data["agents", "trail"]]
        return env.rand_action(data).set(("agents", "trail"), ms.Ragged.from_list(longer))

    lengths = next(env.batches(6, policy))["next", "agents", "trail"].lengths()
    assert lengths.T.tolist() == [[2, 3, 4, 5, 6, 7], [2, 1, 2, 3, 4, 1]]


def test_a_primer_sees_births_in_flags_that_the_env_writes_again():
    env = Blinking()
    env.groups = {"agents": [0]}
    assert remembering(env) == [[1, 2, 3, 0, 1, 2]]


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float64, torch.float64),
        (torch.int8, torch.int64),
        (torch.uint8, torch.int64),
        (torch.bool, torch.int64),
    ],
)
def test_narrow_rewards_are_summed_in_a_wide_dtype(narrow, wide):
    ones = ms.Apply(lambda reward: torch.ones_like(reward, dtype=narrow), "reward")
    env = ms.TransformedEnv(Counting(300), ms.Compose(ones, ms.RewardSum()))
    sums = env.rollout(300)["next", "episode_reward"]
    assert sums.dtype == env.observation_spec["episode_reward"].dtype == wide
    assert sums[-1].item() == 300
