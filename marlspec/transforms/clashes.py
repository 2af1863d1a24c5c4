"""What happens when a transform adds an entry for which the env has no free place."""

import warnings

from marlspec.data.errors import Key, SpecError, show_dtype, show_key
from marlspec.envs.schema import Schema
from marlspec.specs.base import TensorSpec
from marlspec.specs.interface import keys_of
from marlspec.transforms.base import Transform


def report_clashes(transform: Transform, added: TensorSpec) -> None:
    """Warns where a transform, once attached, has put an entry in place of one with another form.

    One of the same form is taken over in silence, as when a transform is used twice.

    Raises:
        SpecError: If an added key lies under a leaf.
    """
    name = type(transform).__name__
    old, new = _forms(transform._before), _forms(transform._stage)
    for key in keys_of(added):
        leaf = next((key[:n] for n in range(1, len(key)) if key[:n] in old), None)
        if leaf is not None:
            raise SpecError(
                f"{name} writes {show_key(key)}, but {show_key(leaf)} is a leaf of the env: "
                "choose another key"
            )
        nested = any(len(other) > len(key) and other[: len(key)] == key for other in old)
        if nested or not old.get(key, set()) <= new[key]:
            was = "nested entries" if nested else " and ".join(sorted(old[key]))
            warnings.warn(
                f"{name} writes {show_key(key)} as {' and '.join(sorted(new[key]))}, in place of "
                f"the env's own {was}: rename that entry to keep it",
                stacklevel=2,
            )


def require_one_row_each(transform: Transform, key: Key) -> None:
    """Refuses an entry for each agent in a group that has other dims than envs and agents."""
    env, group = transform.parent, key[0]
    expected, found = (*env.batch_size, len(env.groups[group])), tuple(env._group_shape(group))
    if found != expected:
        raise SpecError(
            f"{type(transform).__name__} writes {show_key(key)}: "
            f"expected a group of shape {expected}, found {found}"
        )


def _forms(schema: Schema) -> dict[Key, set[str]]:
    """Each key's dtypes and shapes, with the stack dims, so that dense and lazy ones compare."""
    forms: dict[Key, set[str]] = {}
    stacks = dict(schema.layout.stacks())
    for key, leaf, _ in schema.columns:
        shape = list(leaf.shape)
        for form in (stacks[key[:n]] for n in range(len(key)) if key[:n] in stacks):
            shape.insert(form.dim, form.kinds.count)
        dtype = "objects" if leaf.dtype is None else show_dtype(leaf.dtype)
        forms.setdefault(key, set()).add(f"{dtype} {tuple(shape)}")
    return forms
