"""What torch, tensordict and NumPy alone cost, where that explains a missed target."""

from collections.abc import Callable

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict

from benchmarks.idle import IdleEnv
from benchmarks.teams import our_team
from benchmarks.timing import alternate

AGENTS = 1024


def main() -> None:
    # An agent has 2.5 vectors on average, and one scalar.
    vectors, scalars = torch.zeros(AGENTS * 5 // 2 * 4), torch.zeros(AGENTS, dtype=torch.int64)
    tables = [dict.fromkeys("abcd"[: 3 + i % 2], scalars) for i in range(AGENTS)]
    members, batch = [TensorDict(table) for table in tables], torch.Size()
    parts = {
        "a tensor per vector": lambda: vectors.unsafe_split_with_sizes([4] * (len(vectors) // 4)),
        "a tensor per scalar": lambda: [row.data for row in scalars.unbind()],
        "a tensordict": lambda: [TensorDict(table, batch) for table in tables],
        "joining the lazy stack": lambda: LazyStackedTensorDict(*members),
        "all of zero()": our_team(AGENTS).zero,
    }
    for name, seconds in zip(parts, alternate(*parts.values(), rounds=15)):
        print(f"Per agent, {name}: {seconds / AGENTS * 1e6:.1f} µs")
    small, large = alternate(_gathering(AGENTS), _gathering(10 * AGENTS), rounds=5)
    print(f"Gathering observations by hand, for 10 times the agents: {large / small:.0f} times")


def _gathering(count: int) -> Callable[[], None]:
    env = IdleEnv(count)
    seen, _ = env.reset()
    kinds = [env.agents[i::4] for i in range(4)]

    def gather() -> None:
        for kind in kinds:
            values = [seen[agent] for agent in kind]
            for key in values[0]:
                np.array([value[key] for value in values])

    return gather


if __name__ == "__main__":
    main()
