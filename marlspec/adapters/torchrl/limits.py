"""Refusing an episode's end that is set on TorchRL's side of the bridge.

TorchRL's limits set only the flags of its done spec. The agents' flags can't be among those, since
a death would then start a new trajectory. So such a limit would miss them.
"""

import torch
from tensordict import TensorDictBase

from marlspec.envs.flags import FLAGS
from marlspec.envs.schema import Schema


def has_agent_flags(schema: Schema) -> bool:
    """Whether there are done flags that aren't the root's."""
    keys = (schema.columns[i].key for i in schema.dones)
    return any(len(key) > 1 and key[-1] in FLAGS for key in keys)


def outside_limit(cause: str) -> RuntimeError:
    """The error for a limit that can't reach the agents' flags."""
    return RuntimeError(
        f"{cause} ends an episode without the agents' own done flags, so a loss would run on into "
        "the next one: set the limit inside the bridge, as in "
        "to_torchrl(marlspec.TransformedEnv(env, marlspec.StepCounter(n)))"
    )


class LatestEnd:
    """Which envs the latest step ended, to tell an end that is added from outside."""

    def __init__(self, result: TensorDictBase) -> None:
        self.result = result
        """The step's result, which TorchRL's transforms go on to write into."""
        self._done: torch.Tensor = result.get("done").clone()

    def require_no_other(self, ended: torch.Tensor | None) -> None:
        """Raises if these flags, which start with the batch dims, end an env that was going on."""
        if ended is None:
            return
        batch_size = self.result.batch_size
        ours = self._done.reshape(*batch_size, -1).any(-1)
        theirs = ended.to(ours.device).reshape(*batch_size, -1).any(-1)
        if (theirs & ~ours).any():
            raise outside_limit("a limit or a restart on TorchRL's side")
