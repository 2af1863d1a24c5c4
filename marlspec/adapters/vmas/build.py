"""The way in from VMAS."""

import difflib
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from marlspec import extras
from marlspec.adapters.vmas.env import VmasEnv
from marlspec.adapters.vmas.stream import Stream
from marlspec.data.errors import SpecError
from marlspec.data.values import describe
from marlspec.envs.seeding import read_seed
from marlspec.specs.base import Device, TensorSpec, as_device

# These arguments of `vmas.make_env` choose the form of its results, which the adapter must know.
_FORM = {"wrapper": None, "dict_spaces": False, "terminated_truncated": True}


def from_vmas(
    scenario: Any,
    num_envs: int,
    *,
    groups: str | Mapping[str, Sequence[Hashable]] = "all",
    kinds: str | Mapping[str, Sequence[Hashable]] | None = None,
    info: bool | TensorSpec | None = None,
    device: Device | None = None,
    **kwargs: Any,
) -> VmasEnv:
    """Adapts a VMAS scenario as an env of batch size `(num_envs,)`.

    The data has the layout of `from_pettingzoo`, stays in torch, and carries gradients from
    actions to what follows. The env has a random stream of its own.

    All agents stay until their env ends. Rollouts restart just the envs that have ended, and
    stepping one without a reset is an error. A bad action is refused before any env moves. A reset
    of the whole batch starts a new autograd graph, and so does each batch of `env.batches`.

    The first episode after `set_seed(s)` is that of VMAS's `reset(seed=s)`. No other env or global
    generator disturbs the stream or is disturbed by it, and `state_dict` holds it. Some scenarios
    draw a part of their world once, when it is made. That draw uses the argument `seed`, which also
    calls `set_seed`, or 0 without one.

    Args:
        scenario: The name of one of VMAS's scenarios, or a `BaseScenario` object of its own.
        num_envs: How many copies VMAS simulates at once.
        groups: `"all"`, `"kind"`, `"name"`, `"agent"` or a dict, as for `from_pettingzoo`.
        kinds: `"name"` or a dict, as for `from_pettingzoo`.
        info: `None` drops infos. A composite spec names the entries wanted of each agent. `True`
            keeps those that the first reset reports, as tensors, and refuses later ones. A bool
            `"_name"` beside each entry says whether it is there.
        device: Where the simulation runs and the data lies.
        **kwargs: For `vmas.make_env` and the scenario, such as `max_steps`, `continuous_actions`
            or `n_agents`. `grad_enabled` is true unless given. `render_mode` says what
            `env.render(env_index=0)` does: `"rgb_array"`, the default, or `"human"`.

    Returns:
        The env, with the VMAS env as `unwrapped`.

    Raises:
        ImportError: If the `vmas` extra isn't installed.
        SpecError: For an unknown scenario, or groups that don't fit its agents.

    >>> env = from_vmas("simple_speaker_listener", 4)
    >>> [tuple(agent["observation"].shape) for agent in env.rollout(5)["agents"].unbind(2)]
    [(4, 5, 3), (4, 5, 11)]
    """
    vmas = extras.require("vmas", "vmas")
    _check_scenario(vmas, scenario)
    if operator.index(num_envs) < 1:
        raise ValueError(f"expected num_envs of at least 1, found {num_envs}")
    for name, value in _FORM.items():
        if kwargs.get(name, value) != value:
            raise TypeError(f"from_vmas lays out the data itself: leave out {name}=")
    seed, render_mode = kwargs.pop("seed", None), kwargs.pop("render_mode", "rgb_array")
    if seed is not None:
        seed = read_seed(seed)
    if render_mode not in ("rgb_array", "human"):
        raise ValueError(f"expected render_mode 'rgb_array' or 'human', found {render_mode!r}")
    place = torch.get_default_device() if device is None else as_device(device)
    arguments = {"grad_enabled": True, **kwargs, **_FORM}
    # Some scenarios draw their world once, here. A fixed seed lets `set_seed` repeat a run.
    with Stream(seed or 0, place).in_use():
        raw = vmas.make_env(scenario, operator.index(num_envs), device=place, **arguments)
    on_cpu_by_default = device is None and place.type == "cpu"
    env = VmasEnv(raw, groups, kinds, info, None if on_cpu_by_default else place, render_mode)
    if seed is not None:
        env.set_seed(seed)
    return env


def _check_scenario(vmas: Any, scenario: Any) -> None:
    if isinstance(scenario, vmas.simulator.scenario.BaseScenario):
        return
    if not isinstance(scenario, str):
        found = f"the class {scenario.__name__}" if isinstance(scenario, type) else None
        raise TypeError(
            "expected a VMAS scenario's name or a BaseScenario object, "
            f"found {found or describe(scenario)}"
        )
    known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
    if scenario.removesuffix(".py") not in known:
        close = difflib.get_close_matches(scenario, known, 1)
        way_out = f"did you mean {close[0]!r}?" if close else f"VMAS has {', '.join(known)}"
        raise SpecError(f"unknown VMAS scenario {scenario!r}: {way_out}")
