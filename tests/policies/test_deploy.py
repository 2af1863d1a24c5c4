"""A deployed policy gives a raw env the actions that it got in training."""

import pickle

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mpe2 import simple_speaker_listener_v4

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.envs.test_paths import Squad, squad, squads
from tests.envs.toys import Counting
from tests.policies.test_team_policy import LISTER, for_each_item

Floats = ms.UnboundedContinuousTensorSpec


def remembering(rows):
    """Its choice depends on all that it sees, and on all that it has seen."""
    hidden = 0.7 * rows["hidden"] + rows["observation"].flatten(1).float().sum(1, keepdim=True)
    mask = rows.get("action_mask", torch.ones(len(rows), 5))
    scores = (hidden * torch.arange(1, mask.shape[1] + 1)).sin() + 2
    return {"action": (scores * mask).argmax(1), ("next", "hidden"): hidden}


def prepared(env, *transforms):
    """The env under transforms that have learnt their statistics."""
    memory = {
        group: ms.CompositeSpec(hidden=Floats((len(ids), 1)), shape=(len(ids),))
        for group, ids in env.groups.items()
    }
    normalize = ms.Normalize()
    inner = ms.TransformedEnv(env, ms.Compose(normalize, ms.FrameStack(2), ms.RewardSum()))
    env = ms.TransformedEnv(inner, ms.Compose(ms.TensorDictPrimer(memory), *transforms))
    env.set_seed(5)
    env.rollout(6, break_when_any_done=False)
    normalize.frozen = True
    return env


def actions_of(env, policy):
    """By step, the actions of those who act in the first episode of env 0."""
    env.set_seed(0)
    episode = env.episodes(1, policy)[0]
    agents = env.by_agent(episode)
    return [
        {agent: own["action"][t].tolist() for agent, own in agents.items() if own["mask"][t]}
        for t in range(len(episode))
    ]


def played_together(agent, raw):
    agent.reset()
    observations, infos = raw.reset(seed=0)
    found = []
    while raw.agents:
        found.append(agent(observations, infos, acting=raw.agents))
        observations, _, _, _, infos = raw.step(found[-1])
    return found


@settings(max_examples=15)
@given(squads(), st.booleans())
def test_a_parallel_env_with_deaths_masks_and_a_memory(arguments, batched):
    env = prepared(ms.SerialEnv(2, lambda: squad(**arguments)) if batched else squad(**arguments))
    policy = ms.TeamPolicy(env, dict.fromkeys(env.groups, remembering))
    expected = actions_of(env, policy)
    env.close()
    agent, raw = (
        ms.deploy(env, policy),
        Squad(**{k: arguments[k] for k in arguments.keys() - {"groups"}}),
    )
    assert played_together(agent, raw) == played_together(agent, raw) == expected


@pytest.mark.parametrize("engine", [ms.SerialEnv, ms.ParallelEnv])
def test_a_turn_based_env_from_a_closed_vector(engine):
    with prepared(engine(2, lambda: ms.from_pettingzoo("classic/connect_four-v3"))) as env:
        policy = ms.TeamPolicy(env, {"agents": remembering})
        expected = actions_of(env, policy)
    agent = pickle.loads(pickle.dumps(ms.deploy(env, policy)))
    raw, found = ms.from_pettingzoo("classic/connect_four-v3").unwrapped, []
    assert isinstance(raw, pettingzoo.AECEnv)
    raw.reset(seed=0)
    for name in raw.agent_iter():
        observation, _, terminated, truncated, _ = raw.last()
        if terminated or truncated:
            break
        found.append(agent({name: observation}))
        raw.step(found[-1][name])
    assert found == expected and len({move for own in found for move in own.values()}) > 2


def test_actions_are_mapped_back_once_and_a_step_limit_ends_nothing():
    class Delayed(ms.Transform):
        calls = 0

        def _inv_call(self, tensordict):
            self.calls += 1
            tensordict["agents"].apply_(
                lambda x: x * 0 if self.calls == 2 and x.is_floating_point() else x
            )
            return tensordict

    def make():
        return simple_speaker_listener_v4.parallel_env(continuous_actions=True, max_cycles=4)

    chain = ms.Compose(ms.RescaleActions(), Delayed(), ms.StepCounter(2))
    env = ms.TransformedEnv(ms.from_pettingzoo(make()), chain)
    low = {"kind_0": lambda rows: -torch.ones(len(rows), 3), "kind_1": None}
    found = played_together(ms.deploy(env, ms.TeamPolicy(env, low)), make())
    assert [own["speaker_0"].tolist() for own in found] == [[x] * 3 for x in (0, 0.5, 0, 0)]
    assert found[0]["speaker_0"].dtype == np.float32 and env.transform[1].calls == 0


def test_a_gymnasium_team():
    env = ms.from_gymnasium("lbforaging:Foraging-8x8-2p-1f-v3")
    agent = ms.deploy(env, lambda td: td.set(("agents", "action"), torch.tensor([1, 3])))
    raw = gymnasium.make("Foraging-8x8-2p-1f-v3", disable_env_checker=True)
    observations = dict(zip(env.groups["agents"], raw.reset(seed=0)[0]))
    assert agent(observations) == {"agent_0": 1, "agent_1": 3}


def test_it_shares_the_networks_and_neither_shares_nor_changes_the_statistics():
    net, normalize = torch.nn.Linear(2, 5), ms.Normalize()
    env = ms.TransformedEnv(squad(widths=(2,), lives=(9,)), normalize)
    env.rollout(3)
    count, seen = normalize.stats["agents", "observation", "kind_0"].count.clone(), []

    def act(rows):
        seen.append((rows["observation"].tolist(), torch.is_grad_enabled()))
        return net(rows["observation"]).argmax(1)

    agent, ones = ms.deploy(env, ms.TeamPolicy(env, {"agents": act})), {"a_0": np.ones(2)}
    for best in 3, 1:
        net.bias.data[best] = 1000 * (4 - best)
        assert agent(ones) == {"a_0": best}
        assert normalize.stats["agents", "observation", "kind_0"].count.equal(count)
        count += len(env.rollout(3)) + 1
    assert seen[0] == seen[1] and seen[0][1] is False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": {"b": np.zeros(2)}}, "unknown agent 'b'; the agents are 'a_0'"),
        ({"observations": {"a_1": np.zeros(2)}}, r"'a_1', key 'observation'.*\(3,\), found \(2,\)"),
        ({"observations": {}, "acting": ["a_0"]}, "'a_0', key 'observation'.*missing"),
    ],
)
@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_bad_observation_is_refused_and_the_call_can_be_made_again(
    arguments, message, calls_before
):
    env = ms.TransformedEnv(squad(), ms.StepCounter())
    agent = ms.deploy(env, lambda td: td.set(("agents", "action"), td["step_count"].expand(3)))
    observations, _ = Squad().reset()
    for _ in range(calls_before):
        agent(observations)
    with pytest.raises(ms.SpecError, match=message):
        agent(**arguments)
    assert agent(observations) == dict.fromkeys(observations, calls_before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Counting, "from_pettingzoo or from_gymnasium.*found Counting"),
        (lambda: ms.from_pettingzoo(Squad(), roster=3), "slots"),
        (
            lambda: ms.SerialEnv(1, lambda: ms.from_pettingzoo("mpe2.simple_v3", state=True)),
            "state",
        ),
        (lambda: ms.SerialEnv(1, lambda: ms.TransformedEnv(squad(), ms.RewardSum())), "around"),
    ],
)
def test_envs_that_cannot_be_deployed(make, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.deploy(make(), lambda td: td)


def test_playing_by_turns_what_was_trained_in_parallel_is_refused():
    env = ms.from_pettingzoo("mpe2.simple_speaker_listener_v4")
    agent = ms.deploy(env, ms.TeamPolicy(env, {"agents": None}))
    speaker, listener = ({name: seen} for name, seen in env.unwrapped.reset()[0].items())
    agent(speaker)
    agent(listener)
    with pytest.raises(ms.SpecError, match=r"'speaker_0' comes back.*acting=raw.agents"):
        agent(speaker)
    assert list(agent(speaker, acting=list(speaker))) == ["speaker_0"]


@pytest.mark.parametrize("form", [Together, InTurns])
@pytest.mark.parametrize("masks", ["info", "observation"])
def test_masks_in_the_infos_cannot_be_left_out(form, masks):
    env, raw = ms.from_pettingzoo(form(masks=masks)), Together(masks=masks)
    policy = ms.TeamPolicy(env, {"agents": lambda rows: rows["action_mask"].int().argmax(-1)})
    agent = ms.deploy(env, policy)
    for seed in range(4):
        agent.reset()
        observations, infos = raw.reset(seed=seed)
        seen, told = {"a_0": observations["a_0"]}, {"a_0": infos["a_0"]}
        if masks == "info":
            for wrong in None, {}, told["a_0"]:
                with pytest.raises(ms.SpecError, match=r"'a_0', key 'action_mask'.*infos"):
                    agent(seen, wrong)
        mask = (told if masks == "info" else seen)["a_0"]["action_mask"]
        assert agent(seen, told if masks == "info" else None) == {"a_0": mask.argmax()}


def test_infos_that_the_policy_could_read_cannot_be_left_out():
    info = ms.CompositeSpec(goal=ms.DiscreteTensorSpec(3))
    env = ms.from_pettingzoo(Together(tell=lambda *_: {"goal": 2}), info=info)
    agent = ms.deploy(env, ms.TeamPolicy(env, {"agents": lambda rows: rows["info", "goal"]}))
    observations, infos = env.unwrapped.reset()
    with pytest.raises(ms.SpecError, match=r"key 'info'.*no infos"):
        agent(observations)
    assert agent(observations, infos) == {"a_0": 2, "a_1": 2}
    assert agent(observations, {}) == {"a_0": 0, "a_1": 0}


@pytest.mark.parametrize("space", [box(1, 2), gymnasium.spaces.Sequence(box(2), stack=True)])
def test_no_agent_acts_on_nan(space):
    env = ms.from_pettingzoo(Together(Role(space), Role(space)))
    policy = ms.TeamPolicy(env, {"agents": lambda rows: [1] * len(rows)})
    agent = ms.deploy(env, policy)
    good = {"a_0": np.float32([[1, 1]]), "a_1": np.float32([[1, 1]])}
    bad = good | {"a_1": np.float32([[1, np.nan]])}
    with pytest.raises(ms.SpecError, match=r"'a_1', key 'observation'.*NaN"):
        agent(bad)
    agent.reset()
    agent(good)
    assert agent(bad, acting=["a_0"]) == {"a_0": 1}


def test_a_transform_may_replace_nan():
    env = ms.TransformedEnv(ms.from_pettingzoo(Together(Role())), ms.Apply(torch.nan_to_num))
    agent = ms.deploy(env, ms.TeamPolicy(env, {"agents": lambda rows: rows["observation"].sum(1)}))
    assert agent({"a_0": np.float32([2, np.nan])}) == {"a_0": 2}


def test_an_action_for_each_item():
    env = ms.from_pettingzoo(Together(LISTER, LISTER))
    agent = ms.deploy(env, ms.TeamPolicy(env, {"agents": for_each_item}))
    actions = agent({"a_0": np.float32([[1, 0], [1, 1], [3, 0]]), "a_1": np.zeros((0, 2))})
    assert {name: own.tolist() for name, own in actions.items()} == {"a_0": [1, 2, 0], "a_1": []}
