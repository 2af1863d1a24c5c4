"""What a script has set for its whole process, which a new interpreter wouldn't know of."""

import pickle
import socket
import sys
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any

import cloudpickle
import numpy as np
import torch

from marlspec.envs.seeding import derived

_REGISTRIES = (
    ("pettingzoo", "aec_registry"),
    ("pettingzoo", "parallel_registry"),
    ("gymnasium", "registry"),
)

Registry = dict[str, Any]


class Settings:
    """Made in the parent, and applied in each worker.

    Args:
        device: The default device for the workers.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._dtype = device, torch.get_default_dtype()
        self._socket_timeout = socket.getdefaulttimeout()
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._pickled = {
            (module, name): _pickled(registry)
            for module, name in _REGISTRIES
            if (registry := getattr(sys.modules.get(module), name, None))
        }
        self._entries: list[tuple[Registry, Registry]] = []

    def apply(self, first_env: int) -> None:
        torch.set_default_dtype(self._dtype)
        if self._device.type != "cpu":
            torch.set_default_device(self._device)
        socket.setdefaulttimeout(self._socket_timeout)
        # Forked workers start with equal global generators.
        torch.manual_seed(derived(self._seed, first_env))
        np.random.seed()
        # A package that is imported here registers its ids a second time.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for (module, name), entries in self._pickled.items():
            self._entries.append((getattr(import_module(module), name), _unpickled(entries)))

    def register_envs(self) -> None:
        """Makes the parent's ids known, over any that an import here has registered since."""
        for registry, entries in self._entries:
            registry.update(entries)


# An entry that can't travel is left out, as most are never used. Using it is an error.


def _pickled(registry: Registry) -> dict[str, bytes]:
    entries = {}
    for name, entry in registry.items():
        with suppress(Exception):
            entries[name] = cloudpickle.dumps(entry)
    return entries


def _unpickled(entries: dict[str, bytes]) -> Registry:
    registry = {}
    for name, entry in entries.items():
        with suppress(Exception):
            registry[name] = pickle.loads(entry)
    return registry
