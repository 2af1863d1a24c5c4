"""A `"_step"` entry moves some envs of a vector, as if each were stepped alone."""

import pytest
import torch

import marlspec as ms


def speaker():
    return ms.from_pettingzoo("mpe2.simple_speaker_listener_v4", max_cycles=4)


def counted(env):
    return ms.TransformedEnv(env, ms.Compose(ms.FrameStack(3), ms.RewardSum(), ms.StepCounter()))


def plain(env):
    return env


# Env 0 ends at its fourth move, and then rests.
MOVES = torch.tensor([[1, 1, 0], [1, 0, 0], [0, 0, 0], [1, 1, 1], [1, 0, 1], [0, 1, 1]]).bool()


@pytest.mark.parametrize(
    ("engine", "inside", "around"),
    [
        (ms.SerialEnv, plain, plain),
        (ms.SerialEnv, counted, plain),
        (ms.SerialEnv, plain, counted),
        (ms.SerialEnv, counted, lambda env: ms.TransformedEnv(env, ms.FrameStack(2))),
        (ms.ParallelEnv, plain, counted),
    ],
)
def test_each_env_gives_what_it_gives_alone(engine, inside, around):
    singles = [around(inside(speaker())) for _ in range(3)]
    own = [single.reset(seed=i) for i, single in enumerate(singles)]
    with around(engine(3, lambda: inside(speaker()))) as env:
        current = env.reset(seed=0)
        for moving in MOVES:
            step = env.rand_step(current.set("_step", moving))
            for i, single in enumerate(singles):
                if moving[i]:
                    alone = single.step(own[i].update(step[i].select(("agents", "action"))))
                    expected, own[i] = alone["next"], single.step_mdp(alone)
                else:
                    expected = own[i].clone().update(single.full_reward_spec.zero())
                assert (step["next"][i] == expected).all()
            current = env.step_mdp(step)


def test_the_action_of_an_env_that_rests_is_not_judged():
    env = ms.SerialEnv(2, speaker)
    data = env.reset().set(("agents", "action"), torch.tensor([[0, 0], [99, 99]]))
    env.step(data.set("_step", torch.tensor([True, False])))
    with pytest.raises(ms.SpecError, match="env 1, agent 'speaker_0'.*found 99"):
        env.step(data.set("_step", torch.tensor([False, True])))


def test_an_env_that_rests_adds_nothing_to_the_statistics():
    normalize = ms.Normalize()
    env = ms.TransformedEnv(ms.SerialEnv(3, speaker), normalize)
    current = env.reset()
    for moving in MOVES:
        current = env.step_mdp(env.rand_step(current.set("_step", moving)))
    assert (normalize.stats["agents", "observation", "kind_0"].count == 3 + MOVES.sum()).all()


def test_a_wrong_step_entry_is_refused():
    env = ms.SerialEnv(2, speaker)
    with pytest.raises(ms.SpecError, match=r"key '_step': expected bools of shape \(2, 1\)"):
        env.rand_step(env.reset().set("_step", torch.ones(2, 2, dtype=torch.bool)))


def test_a_step_entry_holds_for_one_step():
    env = ms.SerialEnv(2, speaker)
    step = env.rand_step(env.reset().set("_step", torch.tensor([True, False])))
    assert "_step" not in env.step_mdp(step).keys()
    assert "_step" not in env.reset(step.set("_reset", torch.tensor([True, False]))).keys()


def test_a_rest_is_no_move():
    env, moves = ms.SerialEnv(3, speaker), iter(MOVES)
    data = env.rollout(
        len(MOVES), lambda step: env.rand_action(step).set("_step", next(moves).clone())
    )
    values = next_values = torch.ones(*data["agents"].shape, 1)
    result = ms.gae(data, values, next_values, gamma=0.5)
    moved = data["_step"]
    assert result.valid[..., 0, 0].equal(moved)
    turns = ms.OwnTurns()
    assert sum(len(turns(step)[0]) for step in data.split(1, 1)) == moved.sum()
    assert len(ms.OwnTurns()(data)[0]) == moved.sum()
    for i in range(3):
        alone = data[i][moved[i]].exclude("_step")
        expected = ms.gae(alone, values[i][moved[i]], next_values[i][moved[i]], gamma=0.5)
        torch.testing.assert_close(result.advantage[i][moved[i]], expected.advantage)
