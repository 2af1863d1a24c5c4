"""A random stream for one VMAS env."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from marlspec import extras


@cache
def _shared_states() -> list[Any]:
    environment = extras.require("vmas.simulator.environment", "vmas").Environment
    states: list[Any] = environment.vmas_random_state
    return states


class Stream:
    """The states of the generators that scenarios draw from: torch's, NumPy's and Python's.

    For the length of each call, VMAS puts one list of such states in place of the global ones,
    and all its envs share that list. A stream lends its own states to the list.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        seed %= 2**64
        self._device = device
        self._states: list[Any] = [
            torch.Generator().manual_seed(seed).get_state(),
            np.random.RandomState(seed % 2**32).get_state(),
            random.Random(seed).getstate(),
        ]
        # VMAS leaves an accelerator's generator as it is, so that one is swapped here.
        self._on_device = None
        if device.type != "cpu":
            self._on_device = torch.Generator(device).manual_seed(seed).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the calls to a VMAS env inside the block draw from this stream alone."""
        shared = _shared_states()
        theirs, shared[:] = shared[:], self._states
        outside: Any = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self._swap_on_device()
        try:
            yield
        except BaseException:
            # VMAS doesn't put the global states back after an error.
            torch.set_rng_state(outside[0])
            np.random.set_state(outside[1])
            random.setstate(outside[2])
            raise
        finally:
            self._swap_on_device()
            self._states, shared[:] = shared[:], theirs

    def state(self) -> dict[str, Any]:
        """The states as tensors and plain values, which a default `torch.load` accepts."""
        of_torch, (name, keys, *position), of_python = self._states
        return {
            "torch": of_torch.clone(),
            "numpy": (name, keys.tolist(), *position),
            "python": of_python,
            "device": None if self._on_device is None else self._on_device.clone(),
        }

    @classmethod
    def of(cls, state: Mapping[str, Any], device: torch.device) -> "Stream":
        """The stream that `state` came from. Generators check each part on the way."""
        if (state["device"] is None) != (device.type == "cpu"):
            raise ValueError(f"expected the state of a VMAS env on {device.type}, found another's")
        stream, of_numpy, of_python = cls(0, device), np.random.RandomState(), random.Random()
        of_numpy.set_state(state["numpy"])
        of_python.setstate(state["python"])
        of_torch = torch.Generator().set_state(state["torch"].cpu())
        stream._states = [of_torch.get_state(), of_numpy.get_state(), of_python.getstate()]
        if state["device"] is not None:
            stream._on_device = torch.Generator(device).set_state(state["device"].cpu()).get_state()
        return stream

    def _swap_on_device(self) -> None:
        if self._on_device is not None:
            backend = torch.get_device_module(self._device)
            current = backend.get_rng_state(self._device)
            backend.set_rng_state(self._on_device, self._device)
            self._on_device = current
