"""Ways in which people's envs stray from the well-kept ones, to mix into the toys."""

import numpy as np

from tests.adapters.pettingzoo.toys import InTurns, box


def mixed(toy, *mistakes):
    return type(toy.__name__, (*mistakes, toy), {})


class Duck:
    """An env with PettingZoo's methods, but with no base class and nothing to close."""

    def __init__(self, env):
        self.inner = env

    def __getattr__(self, name):
        if name in ("close", "metadata", "unwrapped", "agent_iter"):
            raise AttributeError(name)
        return getattr(self.inner, name)


class NeedsSeed:
    def reset(self, seed=None, options=None):
        return super().reset(seed + 0, options)


class NeedsOptions:
    levels = ()

    def reset(self, seed=None, options=None):
        self.levels = [*self.levels, options["level"]]
        return super().reset(seed, options)


class UndeclaredMasks:
    def _observation(self, agent):
        mask = [int(option != self.time % 3) for option in range(3)]
        return {"observation": super()._observation(agent), "action_mask": mask}


class VectorRewards:
    def reward_space(self, agent):
        return box(2)

    def _reward(self, agent):
        return super()._reward(agent) * np.array([1.0, -0.5])


class CommonInfos:
    def reset(self, seed=None, options=None):
        return self._with_common(super().reset(seed, options))

    def step(self, actions):
        return self._with_common(super().step(actions))

    def _with_common(self, result):
        (self.infos if result is None else result[-1])["common"] = {"time": self.time}
        return result


class EndsForAll:
    """At its length it sets `"__all__"` and no agent's flag, and keeps its agents."""

    def _flags(self, agent):
        role = self.roles[agent]
        return super()._flags(agent) if self.time >= role.leaves else (False, False)

    def step(self, actions):
        result = super().step(actions)
        flags = (self.terminations, self.truncations) if isinstance(self, InTurns) else result[2:4]
        flags[self.hooks.get("all_flag") != "terminated"]["__all__"] = self.time >= self.length
        return result


class Cleared:
    def step(self, action):
        super().step(action)
        self._clear_rewards()


class Tenfold:
    def last(self, observe=True):
        observation, reward, *rest = super().last(observe)
        return observation, 10 * reward, *rest


class PaidAgain:
    """It adds its stale rewards once more in each `None` step."""

    def step(self, action):
        super().step(action)
        if action is None:
            self._accumulate_rewards()


class NeverZeroed:
    def step(self, action):
        mover, held = self.agent_selection, self._cumulative_rewards[self.agent_selection]
        super().step(action)
        if action is not None:
            self._cumulative_rewards[mover] = self._cumulative_rewards[mover] + held


class TeamObservation:
    def step(self, actions):
        result = super().step(actions)
        result[0]["team"] = np.ones(2)
        return result


IN_BOTH = [NeedsSeed, NeedsOptions, UndeclaredMasks, VectorRewards, CommonInfos]
IN_TURNS = [Cleared, Tenfold, NeverZeroed]
TOGETHER = [TeamObservation]
