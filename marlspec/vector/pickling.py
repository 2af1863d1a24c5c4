"""Pickles of policies and transforms, in which the user's own code travels as it is now.

A plain pickle names a function or a class, and a worker would import it afresh, with networks and
settings of its own. So all that isn't installed goes by value, with the globals that it names.
"""

import builtins
import dis
import gc
import io
import operator
import pickle
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import cloudpickle
import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from marlspec.envs.schema import Schema
from marlspec.transforms.statistics import Statistics

RandomSource = (
    random.Random | np.random.Generator | np.random.RandomState | torch.Generator | Space[Any]
)

_RANDOM_SOURCES = random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Space
_WAY_OUT = "or collect without in_workers"
_NEVER_THE_USERS = "marlspec", "torch", "tensordict", "torchrl", "numpy", "gymnasium", "cloudpickle"
_CACHED_FUNCTION = type(cache(len))
_RECEIVED_CLASSES: WeakSet[type] = WeakSet()


class Unpickled(NamedTuple):
    """A value, with all random generators and all networks that it holds at any depth."""

    value: Any
    generators: list[RandomSource]
    networks: list[nn.Module]


def dumps(message: object) -> bytes:
    """Pickles a command or a reply. Only what no module has, such as a lambda, goes by value."""
    file = io.BytesIO()
    _MessagePickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    return file.getvalue()


def pickled_makers(makers: object) -> bytes:
    """`dumps` for the functions that make a worker's envs."""
    file = io.BytesIO()
    _MakerPickler(file, pickle.HIGHEST_PROTOCOL).dump(makers)
    return file.getvalue()


def pickled(
    value: object, known: Sequence[object], what: str, without_schemas: bool = False
) -> bytes:
    """A pickle, in which each of the `known` objects stands for the far end's own.

    Transforms go `without_schemas`, as they work those out again for the far end's envs.

    Raises:
        TypeError: If `value`, which is called `what`, can't be pickled or isn't on the CPU.
    """
    new_pickler = partial(_Pickler, known, without_schemas)
    pickler = new_pickler()
    try:
        return pickler.pickled(value)
    except Exception as error:
        cause = f"{error}; keep that out of what it refers to"
        if isinstance(error, _NotOnTheCpu):
            cause = f"it holds a tensor on {error}: give the workers a copy on the CPU"
        # A global comes after those that lead to it, so the last that fails is the one to name.
        for name, held in reversed(pickler.globals.items()):
            try:
                new_pickler().dump(held)
            except Exception:
                cause = f"in the global {name}, {cause}"
                break
        raise TypeError(f"{what} can't be sent to a worker: {cause}, {_WAY_OUT}") from error


def unpickled(data: bytes, known: Sequence[object]) -> Unpickled:
    """The inverse of `pickled`, with this end's objects in the order of the other's."""
    unpickler = _Unpickler(data, known)
    value = unpickler.load()
    while attributes := unpickler.load():
        for module, name, attribute in attributes:
            setattr(module, name, attribute)
    return Unpickled(value, *unpickler.load())


# The caller's end


class _NotOnTheCpu(Exception):
    pass


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the user's own functions, classes and modules by value.

    Attributes:
        globals: Those that it has met, by their full names.
    """

    def __init__(self, known: Sequence[object], without_schemas: bool) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._without_schemas = without_schemas
        self._numbers = {id(each): number for number, each in enumerate(known)}
        self._generators: list[RandomSource] = []
        self._networks: list[nn.Module] = []
        self._modules: dict[ModuleType, set[str]] = {}
        """The user's modules that are referred to, with the attributes that are still unsent."""
        self._names: set[str] = set()
        """All that the code so far might look up in a module."""
        self.globals: dict[str, object] = {}

    def pickled(self, value: object) -> bytes:
        """`value`, then lists of modules' attributes up to an empty one, then what it holds."""
        self.dump(value)
        while attributes := list(self._attributes_to_send()):
            self.dump(attributes)
        self.dump([])
        self.dump((self._generators, self._networks))
        return self._file.getvalue()

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, Tensor) and not (value.is_cpu or value.is_meta):
            raise _NotOnTheCpu(value.device)
        if self._without_schemas and type(value) is Schema:
            return -1
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType) and _is_the_users(value.__name__):
            self._modules[value] = {name for name in vars(value) if not name.startswith("__")}
            return _module_with, (value.__name__, sorted(self._modules[value]))
        if isinstance(value, _CACHED_FUNCTION) and _is_the_users(value.__module__):
            return _cached_function(value)
        if isinstance(value, TypeVar) and _is_the_users(value.__module__):
            return TypeVar, (value.__name__,)
        if type(value) is cached_property:  # Before Python 3.12 it holds a lock.
            return cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, nn.Module):
            self._networks.append(value)
        elif isinstance(value, _RANDOM_SOURCES):
            self._generators.append(value)
        if type(value) is torch.Generator and value.device.type == "cpu":
            # Its own pickle holds an address, so it would look changed now and then.
            return _torch_generator, (value.get_state().numpy().tobytes(),)
        return super().reducer_override(value)

    def _function(self, function: FunctionType) -> Any:
        if getattr(function, "_torchdynamo_wrapper_id", None) == id(function):
            return _compiled_function(function)
        reduced = self._by_value_if_the_users(function)
        if reduced is NotImplemented:
            return reduced
        _, (code, *_, closure), state, _, _, fill = reduced
        slots = state[1]
        home = function.__globals__.get("__name__", "")
        if getattr(sys.modules.get(home), "__dict__", None) is not function.__globals__:
            home = f"{home}_{id(function.__globals__)}"
        elif not _is_the_users(home):
            # Such as the wrapper that a library's decorator makes.
            slots["__globals__"] = {}
            return _library_function, (code, sys.modules[home], closure), state, None, None, fill
        own, package = slots["__globals__"], function.__globals__.get("__package__")
        own.pop("__name__", None)
        self.globals |= {f"{home}.{name}": value for name, value in own.items()}
        names, imports = _names_and_imports(code, package)
        self._names |= names
        imported = [sys.modules[name] for name in imports if _is_the_users(name)]
        arguments = code, home, package, closure, imported
        return _users_function, arguments, state, None, None, partial(_fill_function, fill)

    def _class(self, cls: type) -> Any:
        reduced = self._by_value_if_the_users(cls)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        make, arguments, *rest = reduced
        of_values = is_dataclass(cls) or issubclass(cls, Enum | tuple)
        name = (cls.__module__, cls.__qualname__) if of_values else None
        return _users_class, (make, arguments, name), *rest

    def _by_value_if_the_users(self, value: type | FunctionType) -> Any:
        name = value.__module__
        if not _is_the_users(name) or name in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(value)
        cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            return super().reducer_override(value)
        finally:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])

    def _attributes_to_send(self) -> Iterator[tuple[ModuleType, str, object]]:
        """Only those that some code names, as a module may also hold a log or a replay buffer."""
        for module, unsent in self._modules.items():
            for name in sorted(unsent & self._names):
                unsent.remove(name)
                self.globals[f"{module.__name__}.{name}"] = vars(module)[name]
                yield module, name, vars(module)[name]


def _is_the_users(name: str) -> bool:
    """Whether a module is loaded, and is Python source that isn't part of an installed package."""
    if name not in sys.modules or name.partition(".")[0] in _NEVER_THE_USERS:
        return False
    found = getattr(sys.modules[name], "__dict__", {})
    if file := found.get("__file__"):
        return name == "__main__" or (file.endswith(".py") and not _is_installed(file))
    return name == "__main__" or not all(map(_is_installed, found.get("__path__", ())))


@cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        return True
    return path.resolve().is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


@lru_cache(4096)
def _names_and_imports(code: CodeType, package: str | None) -> tuple[set[str], list[str]]:
    """The names and texts in a function, and the modules that it imports when it runs."""
    names = {part for name in code.co_names for part in name.split(".")}
    imports = []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:]):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            name = resolve_name("." * level.argval + step.argval, package)
            imports += [name, name.partition(".")[0]]
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, CodeType):
            inner_names, inner_imports = _names_and_imports(constant, package)
            names |= inner_names
            imports += inner_imports
    return names, imports


def _cached_function(function: Any) -> Any:
    """A function under `functools.cache`. What that holds is out of reach, and is made again."""
    for held in gc.get_referents(function):
        results = held.values() if isinstance(held, dict) else [held]
        if any(isinstance(result, nn.Module) for result in results):
            raise TypeError(f"the cache of {function.__qualname__} holds a network")
    return _with_cache, (function.__wrapped__, function.cache_parameters())


def _compiled_function(function: Any) -> Any:
    """A result of `torch.compile`, as the call that makes it."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__))
    return operator.call, (cells["self"].cell_contents, function._torchdynamo_orig_callable)


# A worker's end. Its copies of modules and code last, since `torch.compile` knows them by identity.


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, known: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, number: int) -> object:
        return None if number < 0 else self._known[number]


class _MessagePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and value in _RECEIVED_CLASSES and reduced is not NotImplemented:
            return reduced[:2]  # Else the copy's attributes would replace those of the caller's.
        return reduced


class _MakerPickler(_MessagePickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Statistics):
            raise TypeError(
                "it holds a transform's statistics, and a copy of them would go its own way: "
                "put that transform around the vector, or make a new one inside make_env"
            )
        return super().reducer_override(value)


def _copy_of(name: str) -> ModuleType:
    """This process's copy of a caller's module. The envs may import the original beside it."""
    own_name = _name_of_copy(name)
    if own_name not in sys.modules:
        sys.modules[own_name] = ModuleType(own_name)
    return sys.modules[own_name]


def _name_of_copy(name: str) -> str:
    return f"callers_{name.replace('.', '_dot_')}"


def _module_with(name: str, attributes: list[str]) -> ModuleType:
    def refuse(attribute: str) -> None:
        if attribute not in attributes:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        raise RuntimeError(
            f"{name}.{attribute} wasn't sent to the workers, as no code names it: "
            f"spell it out, {_WAY_OUT}"
        )

    module = _copy_of(name)
    vars(module)["__getattr__"] = refuse
    return module


def _import(
    name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """`__import__` for the user's functions. It finds the copies of the modules that were sent."""
    whole = resolve_name("." * level + name, scope["__package__"]) if level else name
    if "__getattr__" not in getattr(sys.modules.get(_name_of_copy(whole)), "__dict__", ()):
        return builtins.__import__(name, scope, local, fromlist, level)
    return _copy_of(whole if fromlist else whole.partition(".")[0])


_BUILTINS = vars(builtins) | {"__import__": _import}


def _users_function(
    code: CodeType, home: str, package: str | None, closure: Any, imported: list[ModuleType]
) -> FunctionType:
    """The `imported` modules are here only so that they travel."""
    scope = vars(_copy_of(home))
    scope.update(__package__=package, __builtins__=_BUILTINS)
    return FunctionType(_first_copy(code, home), scope, closure=closure)


def _fill_function(fill: Callable[..., None], function: FunctionType, state: object) -> None:
    fill(function, state)
    function.__globals__["__builtins__"] = _BUILTINS  # cloudpickle has put its own there.


def _library_function(code: CodeType, home: ModuleType, closure: Any) -> FunctionType:
    return FunctionType(_first_copy(code, home.__name__), vars(home), closure=closure)


@cache
def _first_copy(code: CodeType, home: str) -> CodeType:
    return code


def _users_class(make: Callable[..., type], arguments: Any, name: tuple[str, str] | None) -> type:
    """A class of values, such as an enum, is the one that the envs here use, if they have it."""
    cls = None
    if name is not None and name[0] != "__main__":
        cls = getattr(sys.modules.get(name[0]), name[1], None)
    cls = cls if isinstance(cls, type) else make(*arguments)
    _RECEIVED_CLASSES.add(cls)
    return cls


def _torch_generator(state: bytes) -> torch.Generator:
    return torch.Generator().set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _with_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)
