"""Lists of any length and objects pass through every transform as they are."""

import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack

import marlspec as ms
from tests.transforms.worlds import Floats

WIDTHS = 2, 3, 2


class Crowd(ms.EnvBase):
    """Agent `i` of env `n` sees `(n + t + i) % 3` things. Only agent 1 can shout, or has a log."""

    def __init__(self, number=0):
        super().__init__()
        self.number = number
        shared = {"things": Floats((-1, 2)), "says": ms.NonTensorSpec(())}
        seen = [ms.CompositeSpec(observation=Floats(width), **shared) for width in WIDTHS]
        does = [ms.CompositeSpec(action=ms.BoundedTensorSpec(0, 4, 1)) for _ in WIDTHS]
        seen[1]["log"], does[1]["shout"] = Floats((2, -1)), Floats((-1,))
        self.observation_spec = {
            "agents": torch.stack(seen),
            "events": Floats((-1,)),
            "news": ms.NonTensorSpec(()),
        }
        self.action_spec = {"agents": torch.stack(does)}
        self.reward_spec = {"agents": ms.CompositeSpec(reward=Floats((3, 1)), shape=(3,))}

    def _shown(self):
        agents = []
        for i, width in enumerate(WIDTHS):
            things, says = seen_by(self.number, self.t, i)
            own = {"observation": torch.full((width,), float(self.t)), "things": things}
            agents.append(TensorDict(own | {"says": NonTensorData(says)}))
        agents[1]["log"] = torch.ones(2, self.t)
        events, news = seen_by(self.number, self.t, 7)
        return TensorDict(agents=lazy_stack(agents), events=events[:, 0], news=NonTensorData(news))

    def _reset(self, tensordict=None):
        self.t = 0
        return self._shown()

    def _step(self, tensordict):
        self.t += 1
        self.received = list(tensordict["agents"].unbind(0))
        result = self._shown().set("done", torch.tensor([self.t >= 2 + self.number]))
        return result.set(("agents", "reward"), torch.ones(3, 1))

    def _set_seed(self, seed):
        pass


def seen_by(env, t, agent):
    count = (env + t + agent) % 3
    things = 100.0 * env + 10 * t + agent + torch.arange(2 * count).reshape(count, 2)
    return things, f"{env} {t} {agent}"


def assert_shows(data, env, t):
    for i, agent in enumerate(data["agents"].unbind(0)):
        things, says = seen_by(env, t, i)
        assert agent["things"].equal(things) and agent["says"] == says
    events, news = seen_by(env, t, 7)
    assert data["events"].equal(events[:, 0]) and data["news"] == news
    assert data["agents"][1]["log"].equal(torch.ones(2, t))


class Looks(ms.Transform):
    """User code, which gets tensordicts."""

    def _step(self, tensordict, result):
        return result

    _reset = _step

    def _inv_call(self, tensordict):
        return tensordict


def memories():
    return torch.stack([ms.CompositeSpec(hidden=Floats(width)) for width in (1, 1, 2)])


TRANSFORMS = {
    "user's": Looks,
    "rescale": ms.RescaleActions,
    "normalize": ms.Normalize,
    "frames": lambda: ms.FrameStack(2),
    "made alike": lambda: ms.Apply(lambda x: x[..., :1]),
    "sum": ms.RewardSum,
    "scale": ms.ScaleRewards,
    "count": lambda: ms.StepCounter(9),
    "index": ms.AgentIndex,
    "init": ms.InitTracker,
    "made unlike": lambda: ms.TensorDictPrimer(agents=memories()),
    "consolidate": ms.Consolidate,
}
CHAIN = [*TRANSFORMS.values(), Looks]
TRANSFORMS["all"] = lambda: ms.Compose(*(make() for make in CHAIN))


def crowds(transform):
    numbers = iter(range(2))
    return ms.TransformedEnv(ms.SerialEnv(2, lambda: Crowd(next(numbers))), transform)


@pytest.mark.parametrize("make", TRANSFORMS.values(), ids=TRANSFORMS)
def test_they_pass_through_steps_and_partial_restarts(make):
    batch = next(crowds(make()).batches(5))
    assert type(batch["agents", "things"]) is type(batch["next", "events"]) is ms.Ragged
    for env, steps in enumerate(batch.unbind(0)):
        for count, step in enumerate(steps.unbind(0)):
            t = count % (2 + env)
            assert_shows(step, env, t)
            assert_shows(step["next"], env, t + 1)


@pytest.mark.parametrize("make", TRANSFORMS.values(), ids=TRANSFORMS)
def test_an_env_that_rests_or_goes_on_keeps_them(make):
    env = crowds(make())
    first, second = torch.tensor([[True], [False]]), torch.tensor([[False], [True]])
    now = env.reset()
    for moving, times in (first, (1, 0)), (second, (1, 1)), (second, (1, 2)):
        now = env.step_mdp(env.rand_step(now.set("_step", moving)))
        for number, t in enumerate(times):
            assert_shows(now[number], number, t)
    now = env.reset(now.set("_reset", first))
    assert_shows(now[0], 0, 0)
    assert_shows(now[1], 1, 2)


@pytest.mark.parametrize("make", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_list_of_actions_reaches_the_env(make):
    env = ms.TransformedEnv(Crowd(), make())
    now = env.rand_action(env.reset())
    now["agents"][1]["shout"] = torch.arange(4.0)
    assert_shows(env.step(now)["next"], 0, 1)
    received = env.base_env.received
    assert ["shout" in agent.keys() for agent in received] == [False, True, False]
    assert received[1]["shout"].tolist() == [0, 1, 2, 3]


def test_a_primer_carries_lists_and_fills_those_of_envs_that_restart():
    env = crowds(ms.TensorDictPrimer(trail=Floats((-1,)), default_value=5))

    def policy(td):
        longer = [torch.cat([trail, trail[-1:] + 1]) for trail in td["trail"]]
        return env.rand_action(td).set("trail", ms.Ragged.from_list(longer))

    trails = next(env.batches(4, policy))["next", "trail"]
    assert trails.tolist() == [
        [[5, 6], [5, 6, 7], [5, 6], [5, 6, 7]],
        [[5, 6], [5, 6, 7], [5, 6, 7, 8], [5, 6]],
    ]


@pytest.mark.parametrize(
    "make",
    [
        ms.RewardSum,
        ms.ScaleRewards,
        lambda: ms.FrameStack(2, "things"),
    ],
)
def test_a_transform_that_needs_a_fixed_shape_refuses_a_list(make):
    env = Crowd()
    env.reward_spec["tips"] = Floats((-1,))
    with pytest.raises(ms.SpecError, match="can't work on key .*'(things|tips)'.*fixed shape"):
        ms.TransformedEnv(env, make())
