"""Many envs in this process."""

from typing import Any

from marlspec.data.buffer import Buffer
from marlspec.envs.buffered import is_remade_in_a_copy
from marlspec.envs.schema import Schema
from marlspec.vector.base import MakeEnv, VectorEnv, makers_of, split_envs
from marlspec.vector.shard import Shard


class SerialEnv(VectorEnv):
    """`n` envs stepped one after another in this process, as one env of batch size `(n,)`.

    Env `i` is seeded `seed + i`. The data is dense over envs and lazy over unlike agents, and
    a leaf with a dynamic dim is a `Ragged`. Data that was returned is never overwritten.

    Entries that no spec declares aren't passed on: those that a policy writes don't reach the envs,
    and those that an env returns are dropped. No gradient passes through, even if the envs are
    differentiable.

    Args:
        n: The number of envs.
        make_env: Makes an unbatched env; or a list of `n` makers. All must have the same specs.

    >>> from marlspec import from_pettingzoo
    >>> with SerialEnv(4, lambda: from_pettingzoo("mpe2.simple_speaker_listener_v4")) as env:
    ...     env.rollout(10)["agents"].batch_size
    torch.Size([4, 10, 2])
    """

    def __init__(self, n: int, make_env: MakeEnv) -> None:
        split_envs(n, make_env, workers=1)
        self._shard = Shard(makers_of(n, make_env), 0)
        try:
            self._set_up([self._shard.describe()])
        except BaseException:
            self.close()
            raise

    def _allocate(self, schema: Schema, adapted: bool) -> tuple[Buffer, Buffer]:
        buffers = Buffer(schema.layout, self.batch_size), Buffer(schema.layout, self.batch_size)
        self._shard.attach(schema, *buffers, adapted)
        return buffers

    def _command(self, name: str, *arguments: Any) -> list[Any]:
        return [getattr(self._shard, name)(*arguments)]

    def _loses_episode_in_a_copy(self) -> bool:
        return any(is_remade_in_a_copy(getattr(env, "unwrapped", env)) for env in self._shard.envs)

    def _release(self) -> None:
        self._shard.close()
