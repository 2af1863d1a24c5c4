"""`FrameStack` and `Normalize` beside TorchRL's `CatFrames` and `VecNormV2`, at 64 agents."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.timing import alternate, show_seconds
from marlspec.envs.interface import schema_of

AGENTS = 64
FRAMES = 4


class Row(NamedTuple):
    """Seconds for one step of all agents."""

    case: str
    ours: float
    theirs: float


def transform_alone(env: Any) -> Callable[[], object]:
    """The transform's own part of a step, on a result that the inner env gave once."""
    current = env.rand_action(env.reset())
    result = env.base_env.step(env.base_env.rand_action(env.base_env.reset()))["next"]
    if not isinstance(env, ms.TransformedEnv):
        return lambda: env.transform._step(current, result.copy())
    outer, inner = schema_of(env).form, schema_of(env.base_env).form
    return lambda: env.transform._on_step(outer.split(current), inner.split(result)).tensordict()


def whole_step(env: Any) -> Callable[[], object]:
    current = env.rand_action(env.reset())
    return lambda: env.step(current).pop("next")


def measure() -> Iterator[Row]:
    from torchrl import envs as rl

    spec = rl.PettingZooWrapper(IdleEnv(AGENTS)).observation_spec
    keys = [key for key in spec.keys(True, True) if key[1] == "observation"]
    vectors = [key for key in keys if key[-1] != "camera"]
    cameras = [key for key in keys if key[-1] == "camera"]
    # TorchRL gets a dense group for each kind, and joins frames along a dim that is already there.
    frames = rl.Compose(
        rl.CatFrames(FRAMES, dim=-1, in_keys=vectors, reset_key="_reset"),
        rl.CatFrames(FRAMES, dim=-3, in_keys=cameras, reset_key="_reset"),
    )
    # `VecNormV2` refuses the uint8 camera, so only ours has that to do.
    pairs = {
        "FrameStack / CatFrames": (ms.FrameStack(FRAMES), frames),
        "Normalize / VecNormV2": (ms.Normalize(), rl.VecNormV2(vectors, reduce_batch_dims=True)),
    }
    for case, (ours, theirs) in pairs.items():
        envs = (
            ms.TransformedEnv(ms.from_pettingzoo(IdleEnv(AGENTS)), ours),
            rl.TransformedEnv(rl.PettingZooWrapper(IdleEnv(AGENTS)), theirs),
        )
        for label, call in (("the transform alone", transform_alone), ("a whole step", whole_step)):
            yield Row(f"{case}, {label}", *alternate(*map(call, envs)))


def main() -> list[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = list(measure())
    table = Table(f"{AGENTS} agents of 4 kinds", "marlspec", "TorchRL", "ratio")
    for case, ours, theirs in rows:
        table.add_row(case, show_seconds(ours), show_seconds(theirs), f"{theirs / ours:.1f}")
    Console(width=120).print(table)
    return rows


if __name__ == "__main__":
    main()
