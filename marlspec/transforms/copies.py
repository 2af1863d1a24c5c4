"""The transforms of one env around another: a worker's envs, or a deployed policy's stand-in."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from marlspec.data.errors import SpecError, show_lines
from marlspec.data.shapes import Shape
from marlspec.envs.base import EnvBase
from marlspec.envs.stepping import is_built_in
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import take
from marlspec.storage import diff
from marlspec.transforms.base import Transform
from marlspec.transforms.compose import Compose
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.primer import TensorDictPrimer

Envs = int | list[int] | None
"""Which envs of a vector the other env stands for; `None` if there is no vector."""

_VERBS = ("reset", "step", "_reset", "_step", "step_mdp", "rand_action")


class Layer(NamedTuple):
    """What it takes to make one `TransformedEnv` again.

    Attributes:
        built: Its specs as its transform made them.
        specs: The same with the user's edits.
    """

    transform: Transform
    built: CompositeSpec
    specs: CompositeSpec


def nested_envs(env: EnvBase) -> list[EnvBase]:
    """The innermost env, and then each that is around it.

    Raises:
        TypeError: If one of them has a method of its own, which a copy wouldn't run.
    """
    for verb in _VERBS:
        if not is_built_in(env, verb):
            raise TypeError(
                f"{type(env).__name__} has its own {verb}, which can't run apart from that env: "
                "make that change a Transform"
            )
    return [*nested_envs(env.base_env), env] if isinstance(env, TransformedEnv) else [env]


def layers_of(wrappers: Sequence[Any]) -> list[Layer]:
    """The layers to copy, in which references to envs must be replaced by the new ones."""
    for env in wrappers:
        env.transform._cut_graph()
    return [Layer(env.transform, env._built.specs, env._specs) for env in wrappers]


def unmade_wrappers(count: int) -> list[TransformedEnv]:
    """Objects for copies to refer to, until `wrap` makes them envs."""
    return [object.__new__(TransformedEnv) for _ in range(count)]


def wrap(
    base: EnvBase, wrappers: Sequence[TransformedEnv], layers: Sequence[Layer], envs: Envs
) -> EnvBase:
    """Attaches the copied layers around `base`, and returns the outermost env.

    Raises:
        SpecError: If the transforms make other specs there.
    """
    for wrapper, layer in zip(wrappers, layers):
        for transform in each_transform(layer.transform):
            transform.parent = None
            if isinstance(transform, TensorDictPrimer):
                _resize(transform, layer.built.shape, envs)
        TransformedEnv.__init__(wrapper, base, layer.transform)
        if differences := diff(part_of(layer.built, envs), wrapper._specs):
            raise SpecError(
                f"{layer.transform!r} makes other specs for another number of envs: size them "
                f"by spec.shape\n{show_lines(differences, 5)}"
            )
        wrapper._take_specs(part_of(layer.specs, envs))
        base = wrapper
    return base


def part_of(specs: Any, envs: Envs) -> Any:
    """A copy of a vector's specs for some of its envs."""
    return specs.clone() if envs is None else take(specs, 0, envs)


def each_transform(transform: Transform) -> Iterator[Transform]:
    """A transform, and all that are composed in it."""
    yield transform
    if isinstance(transform, Compose):
        for inner in transform:
            yield from each_transform(inner)


def _resize(primer: TensorDictPrimer, batch_size: Shape, envs: Envs) -> None:
    """Primers that were given for the whole batch become those of its part."""
    if primer.primers.shape == batch_size:
        primer.primers = part_of(primer.primers, envs)
