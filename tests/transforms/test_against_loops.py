"""Each transform against a slow loop over one agent's lives."""

from copy import deepcopy

import numpy as np
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import marlspec as ms
from tests.transforms.worlds import Scripted, Vandal, adapted, scripted

STEPS, ENVS = 10, 2


def run(env):
    """For each agent, its data before and after each step, with the envs in front."""
    with env:
        env.set_seed(3)
        data = env.rollout(STEPS, break_when_any_done=False)
    data = data if env.batch_size else data.unsqueeze(0)
    sides = [
        [dict(agent.items()) for agent in td["agents"].unbind(2)] for td in (data, data["next"])
    ]
    return list(zip(*sides)), data["next", "done"][..., 0]


def moments(done):
    """Each reset and step in order: the side that shows it, the time, and the envs in it."""
    for t in range(STEPS):
        yield 0, t, [e for e in range(len(done)) if t == 0 or done[e, t - 1]]
        yield 1, t, range(len(done))


def is_present(side, at):
    return side["present"][at] if "present" in side else "done" not in side or not side["done"][at]


def is_observed(side, at):
    return "observed" not in side or side["observed"][at]


def is_alive(agent, at):
    return any(is_present(side, at) for side in agent)


def arrives(agent, at):
    before, after = agent
    replaced = "occupant" in after and before["occupant"][at] != after["occupant"][at]
    return replaced or (is_present(after, at) and not is_present(before, at))


def frames(agents, done, k):
    for i, agent in enumerate(agents):
        seen = {}
        for side, t, envs in moments(done):
            for e in envs:
                if side == 0 or arrives(agent, (e, t)):
                    seen[e] = []
                value = agent[side]["observation"][e, t]
                if is_observed(agent[side], (e, t)):
                    seen[e] = [*seen[e], value][-k:] if seen[e] else [value] * k
                    yield (i, side, e, t), torch.stack(seen[e])
                else:
                    yield (i, side, e, t), torch.stack([value * 0] * k)


def standardised(agents, done, kinds, pools):
    seen = {}
    for side, t, envs in moments(done):
        now = [(i, e, agent[side]) for i, agent in enumerate(agents) for e in envs]
        for i, e, own in now:
            if is_observed(own, (e, t)):
                seen.setdefault((kinds[i], pools[e]), []).append(own["observation"][e, t].numpy())
        for i, e, own in now:
            value = own["observation"][e, t].double()
            if is_observed(own, (e, t)):
                past = np.array(seen[kinds[i], pools[e]], np.float64)
                value = (value - torch.tensor(past.mean(0))) / torch.tensor(
                    past.var(0) + 1e-8
                ) ** 0.5
            yield (i, side, e, t), value.clamp(-1.5, 1.5).float()


def each_value(agents, done, value_of):
    for side, t, envs in moments(done):
        for i, agent in enumerate(agents):
            for e in envs:
                yield (i, side, e, t), value_of(i, agent[side], (e, t))


def sums(agents, done):
    for i, agent in enumerate(agents):
        total = {}
        for side, t, envs in moments(done):
            for e in envs:
                if side == 0 or arrives(agent, (e, t)):
                    total[e] = torch.zeros(1)
                if side == 1 and is_alive(agent, (e, t)):
                    total[e] = total[e] + agent[1]["reward"][e, t]
                yield (i, side, e, t), total[e]


def is_to_move(side, at):
    return side["mask"][at] if "mask" in side else is_present(side, at)


def beginnings(agents, done):
    for i, agent in enumerate(agents):
        has_moved = {}
        for side, t, envs in moments(done):
            for e in envs:
                if side == 0 or arrives(agent, (e, t)):
                    has_moved[e] = False
                elif is_to_move(agent[0], (e, t)):
                    has_moved[e] = True
                is_init = is_present(agent[side], (e, t)) and not has_moved[e]
                yield (i, side, e, t), torch.tensor([bool(is_init)])


def scaled(agents, done, pools, gamma):
    total, seen = {}, {}
    for side, t, envs in moments(done):
        now = [(i, e, agent) for i, agent in enumerate(agents) for e in envs]
        if side == 0:
            total |= {(i, e): 0 for i, e, _ in now}
            continue
        for i, e, agent in now:
            if arrives(agent, (e, t)):
                total[i, e] = 0
            elif is_to_move(agent[0], (e, t)):
                total[i, e] *= gamma
            if is_alive(agent, (e, t)):
                total[i, e] += agent[1]["reward"][e, t].item()
                seen.setdefault(pools[e], []).append(total[i, e])
        for i, e, agent in now:
            var = np.var(seen[pools[e]]) if pools[e] in seen else 1
            reward = agent[1]["reward"][e, t] * is_alive(agent, (e, t))
            yield (i, e, t), (reward / (var + 1e-8) ** 0.5).clamp(-3, 3)


def compare(found, done, key, expected, factor=1):
    for (i, side, e, t), value in expected:
        places = [(side, t)]
        if side == 1 and t + 1 < STEPS and not done[e, t]:
            places.append((0, t + 1))
        for own, time in places:
            got = found[i][own][key][e, time]
            assert (got.shape, got.dtype) == (value.shape, value.dtype)
            is_close = torch.allclose(got.double(), value.double() * factor, atol=1e-4)
            assert is_close, (key, i, own, e, time)


def built(make, place, *transforms):
    def wrapped(env):
        own = deepcopy(transforms)
        for transform in own if place == "nested" else [ms.Compose(*own)]:
            env = ms.TransformedEnv(env, transform)
        return env

    if place == "alone":
        return wrapped(make())
    if place == "inside":
        return ms.SerialEnv(ENVS, lambda: wrapped(make()))
    if place == "batched" and getattr(make, "func", None) is Scripted:
        return wrapped(make((ENVS,)))
    return wrapped(ms.SerialEnv(ENVS, make))


def cases(test):
    places = st.sampled_from(["around", "batched", "nested", "inside", "alone"])
    worlds = given(place=places, make=adapted() | scripted(), later=st.booleans())
    # Shrinking an env takes minutes.
    count = settings.default.max_examples // 5
    return settings(phases=[Phase.generate], max_examples=count)(worlds(test))


def followers(later):
    """Transforms that double the observations, and change their dtype on the way."""
    return [Vandal(), ms.Apply(torch.Tensor.double), ms.Apply(torch.Tensor.float)] * later


@cases
def test_frame_stack_reward_sum_and_agent_index(place, make, later):
    raw, done = run(built(make, place))
    transforms = ms.RewardSum(), ms.AgentIndex(), ms.FrameStack(3), *followers(later)
    found, _ = run(built(make, place, *transforms))
    expected = [(at, x.float() if later else x) for at, x in frames(raw, done, 3)]
    compare(found, done, "observation", expected, 1 + later)
    compare(found, done, "episode_reward", sums(raw, done))
    compare(found, done, "agent_index", each_value(raw, done, lambda i, *_: torch.tensor(i)))


@cases
def test_normalize(place, make, later):
    raw, done = run(built(make, place))
    kinds = {i: kind for kind in make().agent_spec().kinds for i in kind}
    pools = range(ENVS) if place == "inside" else [0] * ENVS
    found, _ = run(built(make, place, ms.Normalize(clip=1.5), *followers(later)))
    compare(found, done, "observation", standardised(raw, done, kinds, pools), 1 + later)


@cases
def test_apply(place, make, later):
    table = torch.arange(100.0) + 200

    def looked_up(rows):
        """It fails on its own results, and makes all kinds alike."""
        return table[rows.long()].reshape(len(rows), -1).sum(1, keepdim=True)

    def value_of(i, side, at):
        return looked_up(side["observation"][at][None])[0] * is_observed(side, at)

    raw, done = run(built(make, place))
    transforms = ms.Apply(looked_up), ms.Apply(lambda r: r.add_(1), "reward"), *followers(later)
    found, _ = run(built(make, place, *transforms))
    compare(found, done, "observation", each_value(raw, done, value_of), 1 + later)
    for agent, (_, after) in zip(raw, found):
        for at in np.ndindex(done.shape):
            assert after["reward"][at] == (agent[1]["reward"][at] + 1) * is_alive(agent, at)


@cases
def test_init_tracker_and_scale_rewards(place, make, later):
    raw, done = run(built(make, place))
    pools = range(ENVS) if place == "inside" else [0] * ENVS
    transforms = ms.InitTracker(), ms.ScaleRewards(0.5, clip=3), *followers(later)
    found, _ = run(built(make, place, *transforms))
    compare(found, done, "is_init", beginnings(raw, done))
    for (i, e, t), expected in scaled(raw, done, pools, 0.5):
        torch.testing.assert_close(found[i][1]["reward"][e, t], expected)
