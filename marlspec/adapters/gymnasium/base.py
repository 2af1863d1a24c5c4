"""What Gymnasium teams have in common, whether they speak in tuples or in dicts."""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from marlspec.adapters.agents.drivers import close
from marlspec.adapters.spaces import codec_for
from marlspec.data.arrays import to_array
from marlspec.data.errors import SpecError
from marlspec.data.values import describe


class GymnasiumTeam:
    """A Gymnasium env, with the attributes by which the adapter knows a PettingZoo env."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._lent = np.random.default_rng(0)
        """The env's `np_random` in its first reset. Some envs keep that, and never use another."""

    def __str__(self) -> str:
        return type(innermost(self.env)).__name__

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Makes the reset that shows the layout draw from a fixed stream.

        Otherwise no seed could repeat a run of lbforaging, whose episodes depend on the one before.
        """
        inner = innermost(self.env)
        if not hasattr(inner, "np_random"):
            yield
            return
        own, inner.np_random = inner.np_random, self._lent
        try:
            yield
        finally:
            inner.np_random = own
        self._reseed_lent(int.from_bytes(copy.deepcopy(own).bytes(8)))

    def raw_reset(self, seed: int | None, options: Any) -> Any:
        """The env's observations and info."""
        if seed is not None:
            self._reseed_lent(abs(seed))
        return _results(self.env.reset(seed=seed, options=options), 2, "reset")

    def raw_step(self, actions: Any) -> Any:
        """The env's five results."""
        return _results(self.env.step(actions), 5, "step")

    @property
    def state_space(self) -> Any:
        return attribute_of(self.env, "state_space")

    def state(self) -> Any:
        method = attribute_of(self.env, "state")
        if not callable(method):
            raise NotImplementedError
        return method()

    def render(self) -> Any:
        inner, mode = innermost(self.env), getattr(self.env, "render_mode", None)
        # lbforaging and rware keep the old `mode` argument, and without it always open a window.
        if mode == "rgb_array" and "mode" in inspect.signature(inner.render).parameters:
            return inner.render(mode=mode)
        return self.env.render()

    def close(self) -> None:
        close(self.env)

    def _reseed_lent(self, seed: int) -> None:
        self._lent.bit_generator.state = np.random.PCG64(seed).state


def idle_action(space: Any) -> Any:
    """For a finished agent of an env that wants all actions: a first option, or about 0."""
    codec = codec_for(space)
    samplers = codec.samplers
    return codec.join(
        [
            samplers[i](0) if i in samplers else to_array(leaf.project(leaf.zero()))
            for i, (_, leaf) in enumerate(codec.leaves)
        ]
    )


def innermost(env: Any) -> Any:
    """The env inside all wrappers."""
    return getattr(env, "unwrapped", env)


def attribute_of(env: Any, name: str) -> Any:
    """The attribute of the outermost wrapper or env that has it, or `None`."""
    try:
        return env.get_wrapper_attr(name) if hasattr(env, "env") else getattr(env, name)
    except AttributeError:
        return getattr(env, name, None)


def infos_for_each(
    info: Mapping[Any, Any], agents: Collection[Any], masks: Mapping[Any, Any]
) -> dict[Any, Any]:
    """Each agent's info: the entries that name no agent, its mask, and the entry that names it."""
    shared = {name: value for name, value in info.items() if name not in agents}
    infos = {agent: shared.copy() for agent in agents}
    for agent, mask in masks.items():
        infos[agent]["action_mask"] = mask
    for agent in info.keys() & infos.keys():
        own = info[agent]
        infos[agent] |= own if isinstance(own, Mapping) else {agent: own}
    return infos


def _results(result: Any, count: int, method: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != count:
        found = len(result) if isinstance(result, tuple | list) else describe(result)
        raise SpecError(
            f"expected the env's {method}() to return {count} values as Gymnasium's do, "
            f"found {found}"
        )
    return result
