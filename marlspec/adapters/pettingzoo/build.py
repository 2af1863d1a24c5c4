"""The way in from PettingZoo."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from marlspec.adapters.agents.drivers import ParallelDriver, close
from marlspec.adapters.agents.env import AdaptedEnv
from marlspec.adapters.agents.table import Slots
from marlspec.adapters.pettingzoo.loading import load
from marlspec.adapters.pettingzoo.turns import TurnDriver, is_turn_based
from marlspec.specs.base import Device, TensorSpec


def from_pettingzoo(
    env: Any,
    *,
    groups: str | Mapping[str, Sequence[Hashable]] = "all",
    kinds: str | Mapping[str, Sequence[Hashable]] | None = None,
    roster: int | Sequence[Hashable] | Sequence[Slots] | None = None,
    state: bool = False,
    info: bool | TensorSpec | None = None,
    observe_idle: bool = False,
    device: Device | None = None,
    reset_options: Mapping[str, Any] | None = None,
    **env_kwargs: Any,
) -> AdaptedEnv:
    """Adapts a PettingZoo env, Parallel or turn-based. It is reset once to learn its layout.

    The env needs PettingZoo's methods, but not its base class. Ids may be any hashable values. A
    step before a reset, after the end, or after the env has raised is a `RuntimeError`.

    - **Names.** Before PettingZoo 1.27, only its own envs' ids are known, with their version. A
      group can't have the name of a root key, such as `"next"` or `"state"`. With `groups="name"`,
      ids that are bare numbers are in `"agents"`.
    - **Observations.** A dict of just `observation` and `action_mask` is unwrapped if the action
      has options to mask, also under a space for the inner value alone. An unobserved agent holds
      zeros, which needn't be in its spec, empty lists, or `None` for non-tensor data.
    - **Vector rewards** have the shape of `reward_space(agent)`. A wrapper that weighs them into
      one number must define that method too, with shape `()` or `(1,)`.
    - **Turns.** A finished agent's flags are set at once. It leaves, with its last observation,
      when the env gives it its `None` turn, as a rule in the same step. The episode lasts as long
      as `agent_iter()`, so all the games of a `MultiEpisodeEnv` are one.
    - **Infos.** A bool `"_name"` beside each entry says whether it is there; if not, the entry is
      zero. With `info=True`, integers stay integers, and a fraction after them is a `SpecError`.
      Any other value that no longer fits its tensor goes to `"other"`, as do names with a leading
      `_`. A float past `2**24` doesn't fit float32: it gets float64 if the first reset has it. A
      spec given as `info` describes one agent, or is a stack with a member for each.
    - **Seeds.** An env that was never seeded is reset with `seed=None`. If it raises in that first
      reset, or in giving its spaces, it is tried again with a seed from the system's entropy, and
      from then on gets a new one in place of `None`.
    - **A number as the roster** makes slots for the kinds that a reset with seed 0 shows, or with
      the seed that you set before the first `reset`. The specs change with that seed. An env that
      was never seeded gets a new seed for each episode, but replays seed 0 first if its kinds would
      otherwise have no slots.

    Args:
        env: An env, a module name (`"mpe2.simple_tag_v4"`), `"module:factory"`, a factory, or an
            id of PettingZoo's registry (`"classic/tictactoe-v3"`). A name gives the Parallel form,
            unless the game is turn-based.
        groups: `"all"` for one group `"agents"`, `"kind"` for a dense group per kind, `"name"` for
            groups by id without its trailing number, `"agent"` for a group each, or a dict from
            group name to ids.
        kinds: Names for the kinds: `"name"` as for `groups`, or a dict from name to ids. With
            `groups="kind"` these are the groups.
        roster: For an env without `possible_agents`: a list of ids, a list of `Slots`, or a number
            of slots for each kind seen at the first reset.
        state: Whether to add `env.state()` under `"state"`. Without a `state_space`, the spec has
            the structure, shapes and dtypes of the first state, and no bounds. Python's floats
            get torch's default dtype, and what is no number is kept as non-tensor data.
        info: `None` drops infos. A composite spec names the entries wanted of each agent. `True`
            makes tensors of the numbers that the first reset reports, and keeps all else in a
            dict at `(group, "info", "other")`, or at the root's `"info"` if it is no agent's.
        observe_idle: Whether a turn-based env is asked for the observations of waiting agents.
        device: Where the data is put.
        reset_options: The `options` of the first reset, and of every later one that has none.
        **env_kwargs: Arguments for the env, if it is given by name. If one has the name of an
            argument above, make the env yourself and pass that.

    Returns:
        An unbatched env, whose `unwrapped` is the PettingZoo env.

    Raises:
        SpecError: The name is unknown, the env lacks spaces, or an argument doesn't fit it.
        TypeError: `env` is no env and names none, or its spaces aren't Gymnasium's.

    >>> env = from_pettingzoo("mpe2.simple_speaker_listener_v4")
    >>> [tuple(agent["observation"].shape) for agent in env.rollout(5)["agents"].unbind(1)]
    [(5, 3), (5, 11)]
    """
    if not isinstance(reset_options, Mapping | None):
        raise TypeError(f"expected a dict as reset_options, found {type(reset_options).__name__}")
    raw = load(env, env_kwargs)
    try:
        driver = TurnDriver(raw, observe_idle) if is_turn_based(raw) else ParallelDriver(raw)
        return AdaptedEnv(raw, driver, groups, roster, state, info, device, reset_options, kinds)
    except BaseException:
        if raw is not env:
            close(raw)
        raise
