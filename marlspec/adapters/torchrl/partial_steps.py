"""TorchRL's partial steps: a `"_step"` entry says which envs of a batch are to move."""

from typing import Any

from marlspec.data.overlay import merge, overlay, where
from marlspec.envs.base import EnvBase
from marlspec.envs.interface import finished, schema_of


def step_some(env: EnvBase, current: Any) -> Any:
    """The result of a step in which the envs that rest keep their data, and earn nothing."""
    moving = current.get("_step").reshape(env.batch_size).bool()
    if not type(env)._step.__module__.startswith("marlspec."):
        # As in TorchRL, a batched env of the user's own is trusted to read the entry.
        return env.step(current).get("next")
    current = current.exclude("_step")
    ended = finished(env, current)
    if paused := (~moving if ended is None else ~(moving | ended)).nonzero().tolist():
        raise NotImplementedError(
            f"key '_step': env {paused[0][0]} is to rest within its episode, but the envs of a "
            f"{type(env).__name__} move together: bridge each env, and batch them with "
            "TorchRL's SerialEnv or ParallelEnv"
        )
    schema = schema_of(env)
    held = overlay(overlay(current, None, schema.spent), env.full_reward_spec.zero())
    # An env can't be stepped past its end. So one that rests starts an episode that nobody sees.
    restarted = env.reset(current.exclude("next").set("_reset", ~moving.unsqueeze(-1)))
    given = schema.layout.join(schema.layout.split(current, wanted=schema.actions))
    legal = schema.layout.split(env.rand_action(restarted.copy()), wanted=schema.actions)
    merge(restarted, where(moving, given, schema.layout.join(legal)))
    return where(moving, env.step(restarted).get("next"), held)
