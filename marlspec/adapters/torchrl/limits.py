"""An episode's end that is set on TorchRL's side of the bridge.

TorchRL's limits set only the flags of its done spec. The agents' flags can't be among those, since
a death would then start a new trajectory. So the bridge passes such an end on to them where
TorchRL shows it the transformed step, and elsewhere refuses it.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.adapters.torchrl.specs import exported_data
from marlspec.data.overlay import merge
from marlspec.envs.flags import FLAGS
from marlspec.envs.schema import Schema


def agent_flags(schema: Schema) -> list[int]:
    """The columns of done flags that aren't the root's."""
    keys = {i: schema.columns[i].key for i in schema.dones}
    return [i for i, key in keys.items() if len(key) > 1 and key[-1] in FLAGS]


def outside_limit(cause: str) -> RuntimeError:
    """The error for a limit that can't reach the agents' flags."""
    return RuntimeError(
        f"{cause} ends an episode without the agents' own done flags, so a loss would run on into "
        "the next one: set the limit inside the bridge, as in "
        "to_torchrl(marlspec.TransformedEnv(env, marlspec.StepCounter(n)))"
    )


class LatestEnd:
    """Which envs the latest step ended, to tell an end that is added from outside."""

    def __init__(self, schema: Schema, result: TensorDictBase) -> None:
        self.result = result
        """The step's result, which TorchRL's transforms go on to write into."""
        self._schema = schema
        self._known = self._by_env(result.get("done"))
        """The envs whose agents know of an end."""

    def pass_on(self, result: TensorDictBase) -> None:
        """Writes an end that the transformed `result` has gained into its agents' flags."""
        schema, done = self._schema, result.get("done", None)
        if done is None or not (added := self._by_env(done) & ~self._known).any():
            return
        step = schema.form.split(result)
        flags = agent_flags(schema)
        if len(schema.values(step, flags)) < len(flags):
            raise outside_limit("a limit beside a transform that takes flags away")
        truncated = added & self._by_env(result.get("truncated", torch.zeros_like(done)))
        terminated = added & ~truncated
        terminated |= added & self._by_env(result.get("terminated", torch.zeros_like(done)))
        ended = schema.ended(schema.ended(step, terminated, "terminated"), truncated, "truncated")
        changed = {at: new for at, new in ended.columns.items() if new is not step.columns[at]}
        merge(result, exported_data(schema.form.join(changed)))
        self._known = self._known | added

    def require_no_other(self, ended: Tensor | None) -> None:
        """Raises if these flags, which start with the batch dims, end an env that was going on."""
        if ended is not None and (self._by_env(ended) & ~self._known).any():
            raise outside_limit("a limit or a restart on TorchRL's side")

    def _by_env(self, flags: Tensor) -> Tensor:
        found = flags.reshape(*self.result.batch_size, -1).any(-1)
        return found.to(self._schema.specs.device or "cpu")
