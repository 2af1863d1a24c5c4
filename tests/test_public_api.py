"""Pins the public names, signatures, methods and attributes against `public_api.txt`.

After a deliberate change, write the listing anew: python -m tests.test_public_api
"""

import ast
import dataclasses
import inspect
import re
import runpy
from functools import cached_property
from pathlib import Path

import marlspec

LISTING = Path(__file__).with_name("public_api.txt")
ROOT = Path(__file__).parents[1]
OPERATORS = "call contains delitem enter eq exit getitem iter len setitem"
# What the subclasses of these classes define.
HOOKS = {"EnvBase": {"_reset", "_step", "_set_seed"}, "Transform": {"_reset", "_step", "_inv_call"}}


def signature(function):
    """Without annotations, which may change without breaking a caller."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def attributes(cls):
    """What the methods of a class assign to `self`."""
    return [
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]


def members(cls):
    """A line for each member that a class of ours defines or inherits from another of ours."""
    wanted = {f"__{name}__" for name in OPERATORS.split()} | HOOKS.get(cls.__name__, set())
    ours = [base for base in cls.__mro__ if base.__module__.startswith("marlspec.")]
    found = {name: value for base in reversed(ours) for name, value in vars(base).items()}
    found = dict.fromkeys(name for base in ours for name in attributes(base)) | found
    if dataclasses.is_dataclass(cls):
        found |= {field.name: None for field in dataclasses.fields(cls)}
    lines = []
    for name, value in sorted(found.items()):
        if name.startswith("_") and name not in wanted:
            continue
        if isinstance(value, property | cached_property):
            lines.append(f"{name} (settable)" if getattr(value, "fset", None) else name)
        else:
            value = value and getattr(cls, name)
            lines.append(name + signature(value) if callable(value) else name)
    return lines


def listing():
    """A class lists only what it adds to, or changes in, its public bases."""
    public = {name: getattr(marlspec, name) for name in sorted(marlspec.__all__)}
    lines = []
    for name, value in public.items():
        lines.append(name + signature(value))
        if inspect.isclass(value):
            bases = [
                b for b in value.__mro__[1:] if b in public.values() or b.__module__ == "builtins"
            ]
            inherited = {line for base in bases for line in members(base)}
            lines += [
                f"{name} derives from {base.__name__}" for base in bases if base is not object
            ]
            lines += [f"{name}.{line}" for line in members(value) if line not in inherited]
    return "\n".join(lines) + "\n"


def test_the_api_is_as_listed():
    hint = "if this is meant, run: python -m tests.test_public_api"
    assert listing() == LISTING.read_text("utf-8"), hint


def test_the_stub_declares_the_same_names():
    imports = ast.parse((ROOT / "marlspec/__init__.pyi").read_text("utf-8")).body
    names = [a.name for node in imports if isinstance(node, ast.ImportFrom) for a in node.names]
    assert sorted(names) == sorted(marlspec.__all__)


def test_every_name_is_in_the_reference_with_a_docstring():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert sorted(re.findall(r"^### (\w+)$", page, re.M)) == sorted(marlspec.__all__)
    written = runpy.run_path(str(ROOT / "docs/write_api.py"))["page"]()
    assert page == written, "run: python docs/write_api.py"
    assert not [name for name in marlspec.__all__ if not getattr(marlspec, name).__doc__]


if __name__ == "__main__":
    LISTING.write_text(listing(), "utf-8")
