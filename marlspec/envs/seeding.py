"""From one seed to random streams that have nothing in common."""

import hashlib
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_being_seeded: ContextVar[tuple[torch.Generator, ...]] = ContextVar("being_seeded", default=())


def read_seed(seed: int, envs: int = 1) -> int:
    """`seed` as an int, if it and the seeds of the further envs of a vector fit 64 bits."""
    seed = operator.index(seed)
    if not -(2**63) <= seed <= 2**64 - envs:
        raise ValueError(f"expected a seed from -2**63 to 2**64 - {envs}, found {seed}")
    return seed


def derived(seed: int, *purpose: object) -> int:
    """A seed for one purpose.

    Seeded as it is, a generator would repeat the draws of any other that a user gives that seed,
    and would ignore all but its lowest 32 bits.
    """
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


@contextmanager
def nesting(generator: torch.Generator | None) -> Iterator[int]:
    """Gives the number of other generators whose envs are passing their seed on to this one.

    With `None` the count starts afresh, for envs that must behave as they do alone.
    """
    chain = () if generator is None else (*_being_seeded.get(), generator)
    token = _being_seeded.set(chain)
    try:
        yield len(set(map(id, chain))) - 1
    finally:
        _being_seeded.reset(token)
