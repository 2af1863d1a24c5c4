"""The bridge to TorchRL. This module imports without it; the others here need it."""

from typing import Any

from marlspec.data.values import describe
from marlspec.envs.base import EnvBase
from marlspec.extras import require
from marlspec.specs.base import TensorSpec


def to_torchrl(env_or_spec: EnvBase | TensorSpec) -> Any:
    """A real TorchRL env or spec, for one of ours. It needs the `torchrl` extra.

    The env's data has the same keys as ours. Only the root flags are in its done spec, and the
    agents' own are observations, so that a death doesn't start a new trajectory. For a time limit,
    put our `StepCounter` on the env before you convert it: that always sets the agents' flags too.
    A limit among TorchRL's transforms sets them only in a collector or a rollout of this env.
    Elsewhere, reaching it is a `RuntimeError`, as is `set_truncated`.

    Its `state_dict` has the states of our transforms inside, such as statistics, and like any
    TorchRL env's, no generators. If there are such states, the result is TorchRL's
    `TransformedEnv`, with one transform that holds them, so its collectors' checkpoints have them.

    A `"_step"` entry and `break_when_all_done=True` work as in TorchRL's own vectors. After
    `env.to(device)` our env stays where it is, and the data is moved both ways.

    Returns:
        A `torchrl.envs.EnvBase` or a `torchrl.data.TensorSpec`.

    Raises:
        SpecError: TorchRL can't hold the spec: a key differs in class, rank or dtype within a
            stack, as a Box beside a Discrete does (use `groups="kind"`), or `Composite` reserves
            it, as it does `"shape"`.

    >>> from marlspec import DiscreteTensorSpec
    >>> type(to_torchrl(DiscreteTensorSpec(3))).__name__
    'Categorical'
    """
    require("torchrl", "torchrl")
    from marlspec.adapters.torchrl import env, specs, states

    if isinstance(env_or_spec, EnvBase):
        return states.keeping_states(env.MarlspecEnv(env_or_spec))
    if isinstance(env_or_spec, TensorSpec):
        return specs.exported(env_or_spec)
    raise TypeError(f"expected a marlspec env or spec, found {describe(env_or_spec)}")


def from_torchrl(env_or_spec: Any) -> Any:
    """Our env or spec for one of TorchRL's. It needs the `torchrl` extra.

    For an env:

    - Without a `group_map` that fits the specs, the groups are found from the actions.
    - A missing done flag is derived from the others. Only the root `"done"` ends an episode, if
      there is one. A partial reset restarts the same rows of the TorchRL env.
    - Random actions obey an `"action_mask"` beside the action. A mask that is only in the
      action spec becomes that observation. It is a `SpecError` if the spec gets one only later, or
      is a lazy stack. Actions are passed on unchecked.
    - `set_seed`, `reset(options=...)` and `render` call the TorchRL env's, the last with
      `mode="rgb_array"` if it takes a mode.

    Args:
        env_or_spec: A TorchRL env or spec. A spec's mask is dropped, as is an entry that is `None`.

    Returns:
        For a spec, a `TensorSpec`. For an env, an `EnvBase` that drives it, with the same keys and
        batch size, its `group_map` as `groups`, and the env itself as `unwrapped`. Its
        `state_dict` includes the TorchRL env's.

    Raises:
        SpecError: We have no such spec, as with `Choice` or a `Categorical` of unknown size.

    >>> from torchrl.data import Categorical
    >>> from_torchrl(Categorical(3))
    DiscreteTensorSpec(n=3, shape=(), dtype=int64)
    >>> from torchrl.envs import PendulumEnv
    >>> from_torchrl(PendulumEnv()).rollout(5)["next", "reward"].shape
    torch.Size([5, 1])
    """
    envs = require("torchrl.envs", "torchrl")
    from marlspec.adapters.torchrl import imported, specs

    if isinstance(env_or_spec, envs.EnvBase):
        return imported.TorchRLEnv(env_or_spec)
    return specs.imported(env_or_spec)
