"""The transforms that work on the items of lists, against plain loops over those lists."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.envs.toys import assert_same
from tests.transforms.worlds import Floats, Returning

STEPS = 9
OBSERVATION = "agents", "observation"


def listed(width):
    return spaces.Sequence(box(width, low=1, high=99), stack=True)


class Seeing:
    """An agent sees 0 to 3 items, which depend on the seed and the time."""

    def __init__(self, *roles):
        super().__init__(*roles, see=self.things)

    def things(self, time, agent, *_):
        rng = np.random.default_rng([self.seed or 0, time, int(agent[-1])])
        (width,) = self.roles[agent].sees.feature_space.shape
        return rng.integers(1, 9, (rng.integers(4), width)).astype(np.float32)


class Lives(Seeing, Returning):
    pass


class Turns(Seeing, InTurns):
    pass


def team(form=Lives):
    roles = Role(listed(2)), Role(listed(3), joins=1, leaves=3), Role(listed(2), leaves=2)
    return ms.from_pettingzoo(form(*roles))


def under(env, *transforms):
    return ms.TransformedEnv(env, ms.Compose(*transforms))


def played(env, policy=None, **options):
    env.set_seed(3)
    return next(env.batches(STEPS, policy, **options))


def in_order(batch):
    """For each reset and step, what each agent has in each env that took part in it."""
    for t in range(STEPS):
        restarted = [e for e in range(2) if t == 0 or batch["next", "done"][e, t - 1]]
        for side, envs in (batch, restarted), (batch["next"], range(2)):
            yield [(i, side[e, t]["agents"][i]) for e in envs for i in range(3)]


@pytest.fixture(scope="module", params=[Lives, Turns])
def compared(request):
    """A function that gives the raw data beside that under some transforms, in order."""

    def vector():
        return ms.SerialEnv(2, lambda: team(request.param))

    raw = list(in_order(played(vector())))
    lengths = {len(own["observation"]) for moment in raw for _, own in moment if own["observed"]}
    assert lengths == {0, 1, 2, 3}
    return lambda *transforms: zip(raw, in_order(played(under(vector(), *transforms))))


def test_normalize_counts_each_real_item_once(compared):
    normalize, seen = ms.Normalize(clip=None), {0: [], 1: []}
    for raw, found in compared(normalize):
        for i, own in raw:
            seen[i % 2] += own["observation"].tolist()
        for (i, own), (_, shown) in zip(raw, found):
            expected = own["observation"]
            if len(expected):
                past = np.array(seen[i % 2])
                expected = (expected.numpy() - past.mean(0)) / np.sqrt(past.var(0) + 1e-8)
            np.testing.assert_allclose(shown["observation"], expected, atol=1e-5)
    assert normalize.stats[(*OBSERVATION, "kind_1")].count.shape == (3,)


def test_apply_changes_each_item_and_may_make_kinds_alike(compared):
    def summed(items):
        return items.add_(1).reshape(len(items), -1).sum(1).long()

    for raw, found in compared(ms.Apply(summed)):
        for (_, own), (_, shown) in zip(raw, found):
            expected = [sum(item) + len(item) for item in own["observation"].tolist()]
            assert shown["observation"].tolist() == expected
            assert shown["observation"].dtype is torch.int64


def test_padding_is_zero_and_masked(compared):
    for raw, found in compared(ms.PadSequences(4)):
        for (i, own), (_, shown) in zip(raw, found):
            items = own["observation"].tolist()
            gap = 4 - len(items)
            assert shown["observation"].tolist() == items + [[0] * (2 + i % 2)] * gap
            assert shown["observation_mask"].tolist() == [True] * len(items) + [False] * gap


def test_padded_lists_serve_whatever_needs_fixed_shapes():
    env = under(team(), ms.PadSequences(3), ms.FrameStack(2))
    ms.check_env_specs(env, steps=5)
    agents = env.rollout(3)["agents"]
    first = agents[:, 0]
    assert torch.equal(first["observation_mask"], first["observation"][..., 0] > 0)
    for view in ms.Padded, ms.Flat:
        view(env.agent_spec().select("observation", "observation_mask"))
        with pytest.raises(ms.SpecError, match="PadSequences"):
            view(team().agent_spec().select("observation"))
    with pytest.raises(RuntimeError, match="PadSequences"):
        ms.Ragged.from_list([torch.ones(2)])[0:] = 0


def test_a_longer_list_names_the_agent_the_key_and_both_numbers():
    def see(time, agent, *_):
        return np.ones((5 if agent == "a_2" and time else 1, 2), np.float32)

    raw = Together(Role(listed(2)), Role(listed(2)), Role(listed(2)), see=see)
    message = r"agent 'a_2', key \('agents', 'observation'\).* most 4 items, found 5"
    with pytest.raises(ms.SpecError, match=message):
        under(ms.from_pettingzoo(raw), ms.PadSequences(4)).rollout(2)


def rich():
    unit = spaces.Dict(place=box(2), sort=spaces.Discrete(3))
    sees = spaces.Dict(
        units=spaces.Sequence(unit),
        map=spaces.Graph(box(2), box(1)),
        own=box(2),
        says=spaces.Text(3),
    )
    return ms.from_pettingzoo(Together(Role(sees), Role(sees)))


def test_lists_of_dicts_and_graphs():
    lengths = {"place": 70, "sort": 80, "nodes": 20, "edges": 200, ("map", "edge_links"): 200}
    raw = rich().reset(seed=0)["agents"][1]["observation"]
    env = under(rich(), ms.Normalize(), ms.PadSequences(lengths))
    shown = env.reset(seed=0)["agents"][1]["observation"]
    assert shown["units", "place"].shape == (70, 2) and shown["units", "sort_mask"].shape == (80,)
    for node, name in ("map", "edge_links"), ("units", "sort"):
        assert torch.equal(shown[node, name][shown[node, f"{name}_mask"]], raw[node, name])
    ms.check_env_specs(env, steps=3)


class Logs(ms.EnvBase):
    """Its lists have their dynamic dims elsewhere, and its action is a list."""

    def __init__(self):
        super().__init__()
        self.observation_spec = {
            "observation": {
                "log": Floats((2, -1)),
                "grid": Floats((-1, -1)),
                "picks": ms.OneHotDiscreteTensorSpec(3, (-1, 3)),
            }
        }
        self.action_spec = ms.BoundedTensorSpec([0, 2, 1], [10, 4, torch.inf], (-1, 3))

    def _reset(self, tensordict=None):
        log, picks = torch.tensor([[1.0, 3], [10, 30]]), self.observation_spec["observation"].one()
        picks = torch.tensor([[0, 0, 1]], dtype=picks["picks"].dtype)
        return TensorDict(observation={"log": log, "grid": torch.ones(1, 2), "picks": picks})

    def _step(self, tensordict):
        self.received = tensordict["action"]
        return self._reset().set("reward", torch.zeros(1))

    def _set_seed(self, seed):
        pass


def test_dynamic_dims_keep_their_places():
    env = under(Logs(), ms.Normalize(), ms.Apply(lambda x: x * 2, ("observation", "log")))
    assert env.reset()["observation", "log"].tolist() == [[-2, 2], [-2, 2]]
    env = under(Logs(), ms.PadSequences(3))
    shown = env.reset()["observation"]
    assert shown["log"].tolist() == [[1, 3, 0], [10, 30, 0]]
    assert shown["grid_mask"].tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert shown["picks"].tolist() == [[0, 0, 1], [1, 0, 0], [1, 0, 0]]
    ms.check_env_specs(env, steps=2)


def test_padding_gets_into_no_statistics():
    with pytest.raises(ms.SpecError, match="count the padding"):
        under(team(), ms.PadSequences(9), ms.Normalize())
    with pytest.raises(ms.SpecError, match="count the padding"):
        under(under(team(), ms.PadSequences(9)), ms.Normalize())


def test_pad_sequences_refuses_bad_input():
    with pytest.raises(ValueError, match="at least 1, found 0"):
        ms.PadSequences(0)
    with pytest.raises(ms.SpecError, match="key 'lgo': expected one of.*'log'"):
        under(Logs(), ms.PadSequences({"log": 2, "grid": 2, "picks": 2, "lgo": 2}))
    with pytest.raises(ms.SpecError, match="'grid'.*expected a length for it"):
        under(Logs(), ms.PadSequences({"log": 2, "picks": 2}))
    env = Logs()
    env.observation_spec["observation", "log_mask"] = Floats(1)
    with pytest.raises(ms.SpecError, match="'log_mask' of its own"):
        under(env, ms.PadSequences(3))


@pytest.mark.parametrize("count", [0, 2])
def test_each_bounded_element_of_each_item_of_an_action_is_mapped_back(count):
    env = under(Logs(), ms.RescaleActions())
    assert env.action_spec == ms.BoundedTensorSpec([-1, -1, 1], [1, 1, torch.inf], (-1, 3))
    actions = torch.tensor([[-1, 0, 7.0], [0.5, 1, 1]])[:count]
    env.step(env.reset().set("action", actions))
    assert env.base_env.received.tolist() == [[0, 3, 7], [7.5, 4, 1]][:count]


@pytest.mark.parametrize("form", [Together, InTurns])
def test_a_teams_lists_of_actions_are_mapped_back(form):
    does = [spaces.Sequence(box(1, high=high), stack=True) for high in (2, 8, 2)]
    raw = form(*(Role(does=space) for space in does))
    env = under(ms.from_pettingzoo(raw), ms.RescaleActions())
    lists = ms.Ragged.from_list([torch.zeros(2, 1), torch.ones(1, 1), torch.ones(0, 1)])
    next(env.batches(3, lambda data: data.set(("agents", "action"), lists)))
    found = {name: own.tolist() for step in raw.received for name, own in step.items()}
    assert found == {"a_0": [[1], [1]], "a_1": [[8]], "a_2": []}


def prepared(env, **options):
    return under(env, ms.Normalize(**options), ms.Apply(lambda x: x[:, :2]), ms.PadSequences(3))


def first_action(data):
    return data.set(("agents", "action"), torch.zeros(data["agents"].shape, dtype=torch.int64))


def test_a_state_and_a_deployed_policy_have_the_items_statistics():
    env, twin, seen = prepared(team()), prepared(team(), frozen=True), []
    played(env)
    twin.load_state_dict(env.state_dict())

    def look(data):
        seen.append(data["agents"].select("observation", "observation_mask"))
        return first_action(data)

    ms.deploy(env, look)(*team().unwrapped.reset(seed=3))
    look(twin.reset(seed=3))
    assert seen[0]["observation"].any()
    assert_same(*seen)


def test_workers_give_the_same_items_and_count_them():
    with ms.ParallelEnv(2, team, workers=1) as vector:
        here, there = prepared(ms.SerialEnv(2, team)), prepared(vector)
        expected, found = played(here, first_action), played(there, first_action, in_workers=True)
    assert_same(found, expected)
    torch.testing.assert_close(dict(there.transform[0].stats), dict(here.transform[0].stats))
