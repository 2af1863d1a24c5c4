"""`from_torchrl(env)` beside a twin of the raw env that runs in TorchRL's own loop."""

from functools import partial

import pytest
import torch
from mpe2 import simple_speaker_listener_v4
from tensordict import TensorDict
from torchrl import data as specs
from torchrl import envs as rl

import marlspec as ms

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
ONE_GROUP = rl.MarlGroupMapType.ALL_IN_ONE_GROUP


def speaker(**kwargs):
    return rl.PettingZooWrapper(simple_speaker_listener_v4.parallel_env(max_cycles=4), **kwargs)


def tictactoe(**kwargs):
    raw = ms.from_pettingzoo("classic/tictactoe-v3").unwrapped
    return rl.PettingZooWrapper(raw, use_mask=True, **kwargs)


def vmas(scenario, **kwargs):
    return rl.VmasEnv(scenario, num_envs=3, max_steps=4, **kwargs)


def staggered():
    """The first env ends before the others, so they are reset apart."""
    early = torch.tensor([[True], [False], [False]])
    stop = rl.transforms.TerminateTransform(lambda td: early & (td["step_count"] == 3))
    return rl.TransformedEnv(vmas("navigation"), rl.Compose(rl.StepCounter(), rl.RewardSum(), stop))


class NestedFlags(rl.EnvBase):
    """Counts up to 2 and to 3, and has no flag at its root."""

    def __init__(self):
        super().__init__(batch_size=(2,))

        def team(**entries):
            return specs.Composite(team=specs.Composite(entries, shape=(2, 1)), shape=(2,))

        self.observation_spec = team(count=specs.Unbounded((2, 1, 1)))
        self.full_action_spec = team(action=specs.Categorical(2, (2, 1)))
        self.full_reward_spec = team(reward=specs.Unbounded((2, 1, 1)))
        self.full_done_spec = team(done=specs.Categorical(2, (2, 1, 1), dtype=torch.bool))

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **kwargs):
        self.kwargs = kwargs
        rows = None if tensordict is None else tensordict.get(("team", "_reset"), None)
        self.count = torch.zeros(2, 1, 1) if rows is None else self.count * ~rows
        return self.observation_spec.zero().set(("team", "count"), self.count)

    def _step(self, tensordict):
        self.count = tensordict["team", "count"] + 1
        done = self.count == torch.tensor([2, 3]).view(2, 1, 1)
        team = TensorDict(count=self.count, reward=self.count, done=done, batch_size=(2, 1))
        return TensorDict(team=team, batch_size=(2,))


ENVS = {
    "parallel": partial(speaker, return_state=True),
    "turns and masks": tictactoe,
    "one-hots in one group": partial(tictactoe, categorical_actions=False, group_map=ONE_GROUP),
    "a batch of games": partial(rl.SerialEnv, 2, tictactoe),
    "vmas, ragged": partial(vmas, "simple_tag", group_map=ONE_GROUP),
    "vmas, discrete": partial(vmas, "simple_speaker_listener", continuous_actions=False),
    "vmas, partial resets": staggered,
    "stateless": lambda: rl.TransformedEnv(rl.PendulumEnv(), rl.StepCounter(3)),
    "nested flags": NestedFlags,
}


def leaves(data, path=()):
    """Every tensor by its key, with a lazy stack's members apart."""
    if isinstance(data, torch.Tensor):
        return {path: data}
    parts = enumerate(data.unbind(-1)) if path[-1:] == ("agents",) else data.items()
    return {key: x for name, part in parts for key, x in leaves(part, (*path, name)).items()}


@pytest.mark.parametrize("name", ENVS)
def test_a_rollout_is_the_raw_envs(name):
    env = ms.from_torchrl(ENVS[name]())
    env.set_seed(3)
    rollout = env.rollout(10, break_when_any_done=False)
    raw = ENVS[name]()
    raw.set_seed(3)
    current, restarts = raw.reset(), 0
    for step in rollout.unbind(-1):
        for key in env.action_keys:
            current[key] = step[key]
        expected, current = raw.step_and_maybe_reset(current)
        found, expected = leaves(step), leaves(expected)
        assert {key[-1] for key in found.keys() - expected.keys()} <= {"truncated"}
        for key, value in expected.items():
            assert found[key].dtype == value.dtype and torch.equal(found[key], value), key
        restarts += any(x.any() for key, x in expected.items() if key[-1] == "done")
    assert restarts


@pytest.mark.parametrize("name", ["parallel", "turns and masks", "vmas, ragged"])
def test_it_passes_the_check(name):
    with ms.from_torchrl(ENVS[name]()) as env:
        ms.check_env_specs(env, steps=6)
    env.close()


def test_the_check_finds_a_fault_of_the_torchrl_env():
    raw = NestedFlags()
    raw.set_spec_lock_(False)
    raw.observation_spec["team", "count"] = specs.Bounded(0, 2, (2, 1, 1))
    with pytest.raises(ms.SpecError, match=r"'count'.*found 3"):
        ms.check_env_specs(ms.from_torchrl(raw))


def test_groups_come_from_the_group_map():
    players = {"player_1": ["player_1"], "player_2": ["player_2"]}
    for raw in tictactoe(), rl.TransformedEnv(rl.SerialEnv(2, tictactoe), rl.StepCounter()):
        assert ms.from_torchrl(raw).groups == players
    env = ms.from_torchrl(vmas("simple_tag", group_map=ONE_GROUP))
    assert env.groups == env.unwrapped.group_map
    assert env.agent_spec().kinds == ((0, 1, 2), (3,))
    assert ms.from_torchrl(NestedFlags()).groups == {"team": [0]}


def test_torchrls_workers_survive_having_no_group_map():
    assert ms.from_torchrl(rl.ParallelEnv(2, speaker)).groups == speaker().group_map
    with ms.from_torchrl(rl.ParallelEnv(1, NestedFlags, mp_start_method="fork")) as env:
        assert env.groups == {"team": [0]}
        counts = env.rollout(4, break_when_any_done=False)["team", "count"]
    assert counts.flatten(2).tolist() == [[[0, 1, 0, 1], [0, 1, 2, 0]]]


def test_random_actions_obey_the_masks():
    env = ms.from_torchrl(tictactoe(group_map=ONE_GROUP))
    env.set_seed(0)
    agents = env.rollout(20, break_when_any_done=False)["agents"]
    legal = agents["action_mask"].gather(-1, agents["action"].unsqueeze(-1)).squeeze(-1)
    assert legal[agents["mask"]].all()


class Alternating(NestedFlags):
    """Its action spec allows only the count's parity."""

    def _step(self, tensordict):
        result = super()._step(tensordict)
        self.allow_parity()
        return result

    def _reset(self, tensordict, **kwargs):
        result = super()._reset(tensordict, **kwargs)
        self.allow_parity()
        return result

    def allow_parity(self):
        self.full_action_spec["team", "action"].update_mask(self.count % 2 == torch.arange(2))


def test_a_mask_that_is_only_in_a_spec_becomes_an_observation():
    raw = Alternating()
    raw.reset()
    env = ms.TransformedEnv(ms.from_torchrl(raw), ms.StepCounter())
    ms.check_env_specs(env, steps=4)
    team = env.rollout(9, break_when_any_done=False)["team"]
    assert torch.equal(team["action"], team["count"][..., 0].long() % 2)
    assert torch.equal(team["action_mask"], team["count"] % 2 == torch.arange(2))


def test_a_spec_that_gets_its_mask_only_later_is_refused():
    with pytest.raises(ms.SpecError, match=r"\('team', 'action'\): the env keeps a mask"):
        ms.from_torchrl(Alternating()).reset()


def test_our_transforms_dont_disturb_the_state_in_its_data():
    class Blank(ms.Transform):
        def _step(self, tensordict, next_tensordict):
            return next_tensordict.set(("team", "count"), torch.zeros(2, 1, 1))

    env = ms.TransformedEnv(ms.from_torchrl(NestedFlags()), Blank())
    rewards = env.rollout(4, break_when_any_done=False)["next", "team", "reward"]
    assert rewards.flatten(1).tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]


def test_stepping_one_tensordict_again_gives_new_results():
    env = ms.from_torchrl(NestedFlags())
    with pytest.raises(RuntimeError, match="call reset"):
        env.rand_step()
    data = env.rand_action(env.reset(options={"level": 2}))
    assert env.unwrapped.kwargs == {"options": {"level": 2}}
    assert [env.step(data)["next", "team", "count"][1].item() for _ in range(2)] == [1, 2]


def test_in_our_vector_it_is_as_alone():
    def make():
        return ms.from_torchrl(tictactoe())

    vector, alone = ms.SerialEnv(2, make), make()

    def first_legal(data):
        for name in alone.groups:
            data[name, "action"] = data[name, "action_mask"].int().argmax(-1)
        return data

    found, expected = (
        env.rollout(10, first_legal, break_when_any_done=False) for env in (vector, alone)
    )
    assert (found[1] == expected).all()


def test_an_env_whose_render_takes_a_mode_is_asked_for_an_array():
    class Drawn(rl.PendulumEnv):
        def render(self, mode="human"):
            return mode

    assert ms.from_torchrl(Drawn()).render() == "rgb_array"
