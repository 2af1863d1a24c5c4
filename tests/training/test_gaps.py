"""Every training piece refuses steps that don't follow each other, and takes those that do."""

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict, lazy_stack

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.training.arena import Arena

SEEN = "agents", "observation"
PIECES = {
    "gae": lambda data: ms.gae(data, *torch.zeros(2, *data["agents"].shape)),
    "n_step": lambda data: ms.n_step(data, 2),
    "chunks": lambda data: ms.chunks(data, 2),
    "episode_returns": ms.episode_returns,
    "OwnTurns": lambda data: ms.OwnTurns()(data),
}


def run(env, *transforms, steps=6, policy=None):
    env = ms.TransformedEnv(env, ms.Compose(*transforms, ms.RewardSum()))
    env.set_seed(0)
    return env.rollout(steps, policy, break_when_any_done=False)


def particles(name="simple_spread_v4"):
    return ms.SerialEnv(2, lambda: ms.from_pettingzoo(f"mpe2.{name}"))


def assert_refused(data, message="follow each other"):
    for piece in PIECES.values():
        with pytest.raises(ms.SpecError, match=message):
            piece(data)


def assert_taken(data):
    """Taken, with the rewards of the moves as they are without any observations."""
    found = {name: piece(data) for name, piece in PIECES.items()}
    blind = data.exclude(SEEN, "step_count")
    torch.testing.assert_close(found["gae"], PIECES["gae"](blind), equal_nan=True)


@pytest.mark.parametrize("name", ["simple_spread_v4", "simple_speaker_listener_v4"])
def test_a_batch_whose_steps_were_moved(name):
    batch = run(particles(name))
    joined = torch.cat([batch[0], batch[1]])
    assert_refused(joined, r"'observation'\) of agent 0: .* step 6 doesn't start")
    assert_refused(torch.cat([batch[:, :3], batch[:, 4:]], 1), "step 3 of env 0")
    for wrong in batch.reshape(-1), batch[:, 0], lazy_stack(joined.unbind(0)):
        assert_refused(wrong)
    assert_taken(batch.clone().rename_(None))
    assert_taken(torch.cat([batch[:, :3], batch[:, 3:]], 1))


def test_a_join_in_a_turn_based_game():
    game = run(ms.from_pettingzoo("classic/connect_four-v3"))
    assert_taken(game)
    for cut, start in (3, 1), (4, 2), (4, 0):
        assert_refused(torch.cat([game[:cut], game[start:]]), f"step {cut} ")


def test_the_step_count_tells_where_observations_do_not():
    batch = run(particles(), ms.StepCounter(4)).exclude(SEEN)
    assert_taken(batch)
    assert_refused(torch.cat([batch[:, :1], batch[:, :1]], 1), "'step_count'.*step 1 of env 0")


@pytest.mark.parametrize("lengths", [[2] * 7, [0, 1, 3, 0, 2, 1, 2]], ids=["alike", "unlike"])
def test_lists_as_observations(lengths):
    data = run(ms.from_pettingzoo(Together(Role(), length=9)))
    lists = ms.Ragged(torch.rand(sum(lengths), 2), torch.tensor(lengths)[:, None])
    for side, own in (data, lists[:-1]), (data["next"], lists[1:]):
        side["agents"].pop("observation")
        side[SEEN] = TensorDict(units=own, batch_size=(6, 1))
    assert_taken(data)
    assert_refused(torch.cat([data, data[1:]]), r"'units'\) of agent 0: .* step 6 ")


def test_a_single_agent_at_the_root():
    seen = torch.rand(5, 3)
    after = {"observation": seen[1:], "reward": torch.ones(4, 1)}
    data = TensorDict(observation=seen[:-1], next=after, batch_size=4, names=["time"])
    assert len(ms.chunks(data, 2)) == 2
    for piece in PIECES["chunks"], PIECES["n_step"]:
        with pytest.raises(ms.SpecError, match="'observation': expected steps that follow"):
            piece(torch.cat([data, data]))


def test_the_rows_of_n_step_are_no_rollout():
    data = run(particles())
    assert_refused(ms.n_step(data, 3), "'discount'.*n_step")
    own = data.set(("next", "discount"), torch.ones(2, 6, 1))
    assert PIECES["gae"](own).valid.all()


def test_own_turns_compares_a_rollout_with_the_last_while_a_move_is_open():
    game, turns = run(ms.from_pettingzoo("classic/connect_four-v3")), ms.OwnTurns()
    turns(game[:3])
    with pytest.raises(ms.SpecError, match="step 0 doesn't start"):
        turns(game[1:])
    assert [len(own) for own in turns(game[3:])] == [2, 1]


def test_transforms_deaths_turns_and_lists_are_no_gaps():
    assert_taken(run(particles(), ms.Normalize(), ms.FrameStack(3), ms.StepCounter(4)))
    assert_taken(run(Arena(batch=(2,)), ms.FrameStack(2), ms.StepCounter(7), steps=30))
    items = spaces.Sequence(box(2), stack=True)
    env = ms.from_pettingzoo(InTurns(Role(items), Role(joins=1, leaves=3), Role(items)))
    assert_taken(next(ms.TransformedEnv(env, ms.RewardSum()).batches(14)))


def test_resting_envs_are_no_gaps():
    env, moves = particles(), iter(torch.tensor([[1, 0], [0, 1], [1, 1]] * 2).bool())

    def policy(step):
        return env.rand_action(step).set("_step", next(moves).clone())

    assert_taken(run(env, ms.FrameStack(2), ms.StepCounter(3), policy=policy))


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda x: x * 2,
        lambda x: x + torch.randn_like(x),
        lambda x: torch.cat([x[..., :1, :] + 1, x[..., 1:, :]], -2),
        lambda x: x[..., :3],
        torch.Tensor.half,
    ],
    ids=["scaled", "noisy", "one agent's", "cut", "cast"],
)
def test_a_policy_may_rewrite_observations(rewrite):
    data = run(particles())
    # Most are zeros, which scaling leaves alone.
    data[SEEN][:, 1:5] = data["next"][SEEN][:, :4] = 0
    assert_taken(data.set(SEEN, rewrite(data[SEEN])))


@pytest.mark.parametrize("order", [torch.arange(7, -1, -1), torch.tensor([3, 7, 1, 5, 0, 2, 6, 4])])
def test_steps_in_another_order_are_no_rewrite(order):
    data = run(particles(), steps=8)[:, order]
    assert data.names[-1] == "time"
    assert_refused(data)


def test_a_step_count_settles_it_for_a_policy_that_clamps():
    data = run(particles(), ms.StepCounter())
    data[SEEN][:, 2].clamp_(-0.01, 0.01)
    assert_taken(data)
    assert_refused(data.exclude("step_count", ("next", "step_count")), "add a StepCounter")


def test_nan_is_no_gap_and_hides_none():
    data = run(particles())
    data[SEEN][..., 0] = data["next"][SEEN][..., 0] = torch.nan
    assert_taken(data)
    assert_refused(torch.cat([data[0], data[1]]))
