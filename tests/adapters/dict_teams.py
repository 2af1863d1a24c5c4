"""A scripted env that speaks in dicts by agent, and the plain loop that plays any such env."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.adapters.pettingzoo.oracle import assert_blank, assert_sees, raw_action
from tests.adapters.pettingzoo.toys import Script

SPACE_FORMS = ["dicts", "methods", "Dicts"]


class InDicts(gymnasium.Env):
    """Plays a `Script`. Some of those who are there get a turn, and any may get a reward.

    A `terse` one leaves out false flags and some last observations.
    """

    def __init__(self, *roles, form="dicts", terse=False, **arguments):
        self.script = script = Script(*roles, **arguments)
        self.terse, self.form = terse, form
        sees = {agent: script.observation_space(agent) for agent in script.roles}
        does = {agent: script.action_space(agent) for agent in script.roles}
        if form == "dicts":
            self.observation_spaces, self.action_spaces = sees, does
        elif form == "methods":
            self.possible_agents = list(script.roles)
            self.get_observation_space, self.get_action_space = sees.get, does.get
        else:
            self.observation_space = spaces.Dict(list(sees.items()))
            self.action_space = spaces.Dict(list(does.items()))

    def reset(self, *, seed=None, options=None):
        self.script._begin(seed, options)
        self.rng = np.random.default_rng(seed or 0)
        self.movers = self._some(self.script.agents) or self.script.agents[:1]
        return self._each(self.script._observation, self.movers), self._infos()

    def step(self, actions):
        script = self.script
        assert list(actions) == self.movers
        script._take(actions)
        here = script.agents + script._joining()
        flags = self._each(script._flags, here)
        finished = [agent for agent in here if any(flags[agent])]
        script.agents = [agent for agent in here if agent not in finished]
        self.movers = self._some(script.agents) or script.agents[:1]
        seen = self.movers + (self._some(finished) if self.terse else finished)
        rewards = self._each(script._reward, self._some(here))
        ends = [{agent: pair[i] for agent, pair in flags.items()} for i in (0, 1)]
        if self.terse:
            ends = [{agent: True for agent in own if own[agent]} for own in ends]
        if self.form == "Dicts":  # Without this, it would get actions for those who have finished.
            ends[0]["__all__"] = False
        if self.terse and script.time >= script.length:
            ends[1] = {"__all__": True}
        return self._each(script._observation, seen), rewards, *ends, self._infos()

    def _some(self, agents):
        return [agents[i] for i in self.rng.permutation(len(agents)) if self.rng.random() < 0.6]

    def _each(self, value_of, agents):
        return {agent: value_of(agent) for agent in agents}

    def _infos(self):
        return self._each(self.script._info, self.script.roles)


def play_beside(env, raw, spaces_of, seed=0, before_reset=lambda: None):
    """Compares an episode value by value. `spaces_of` has PettingZoo's two methods for spaces."""
    before_reset()
    observations, infos = raw.reset(seed=seed)
    before_reset()
    data = env.reset(seed=seed)
    present, ends, seen = set(observations), {}, set(observations)
    shown, rewards = data, None
    while True:
        acting = [agent for agent in observations if agent in present]
        for agent, own in env.by_agent(shown).items():
            assert own["mask"].item() == (agent in acting)
            assert own["present"].item() == (agent in present)
            flags = own["terminated"].item(), own["truncated"].item()
            assert flags == ends.get(agent, (False, False))
            assert own["done"].item() == any(flags)
            if rewards is not None:
                assert own["reward"].item() == rewards.get(agent, 0)
            if agent in seen:
                assert_sees(spaces_of, agent, observations[agent], infos.get(agent, {}), own)
            else:
                assert not own["observed"]
                assert_blank(own["observation"])
        assert shown["done"].item() == (not present)
        if not present:
            return shown

        chosen = env.by_agent(env.rand_action(data))
        actions = {a: raw_action(spaces_of.action_space(a), chosen[a]["action"]) for a in acting}
        observations, rewards, terminations, truncations, infos = raw.step(actions)
        shown = env.step(data)["next"]
        data = env.step_mdp(data)

        present |= {*observations, *rewards} - ends.keys()
        seen = present & observations.keys()
        for agent in present:
            for whose in agent, "__all__":
                flags = bool(terminations.get(whose)), bool(truncations.get(whose))
                if any(flags):
                    ends.setdefault(agent, flags)
        present -= ends.keys()
