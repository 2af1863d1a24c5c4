"""Optional dependencies, and the one line that says how to get a missing one."""

from importlib import import_module
from types import ModuleType

_EXTRA_OF_PACKAGE = {
    "mpe2": "mpe",
    "magent2": "magent",
    "chess": "classic",
    "rlcard": "classic",
    "shimmy": "classic",
    "pyspiel": "classic",
    "open_spiel": "classic",
    "pymunk": "butterfly",
    "Box2D": "sisl",
    "vmas": "vmas",
}
_FAMILIES = ("classic", "butterfly", "sisl")


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises a one-line `ImportError` that says how to install `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name or module, extra) from error


def explain(error: ImportError) -> ImportError:
    """The error with the install command if an extra would cure it, else the error itself.

    It follows the chain of causes, as PettingZoo wraps a failed import in errors of its own.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ModuleNotFoundError) and cause.name and (extra := _extra_for(cause)):
            return _missing(cause.name, extra)
        cause = cause.__cause__ or cause.__context__
    return error


def _extra_for(error: ModuleNotFoundError) -> str | None:
    """The families share packages such as pygame, so the one that asked for it decides."""
    if error.name is None or "." in error.name:
        return None  # The package is there, and the module's name is wrong.
    traceback = error.__traceback__
    while traceback is not None:
        package, _, rest = str(traceback.tb_frame.f_globals.get("__name__")).partition(".")
        if package == "pettingzoo" and (family := rest.partition(".")[0]) in _FAMILIES:
            return family
        traceback = traceback.tb_next
    return _EXTRA_OF_PACKAGE.get(error.name)


def _missing(module: str, extra: str) -> ImportError:
    command = f'pip install ".[{extra}]"'
    return ModuleNotFoundError(
        f"{module} is not installed: run {command} in the marlspec checkout", name=module
    )
