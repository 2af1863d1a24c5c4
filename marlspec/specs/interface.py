"""What the layers above may do with a spec beyond its public verbs."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from marlspec.data.errors import Key, Place, Violation
from marlspec.data.kinds import Kinds, Partition, joined_by, kinds_of
from marlspec.data.layout import Layout, Node, Record
from marlspec.data.layout import Stack as StackNode
from marlspec.data.shapes import Shape
from marlspec.data.stacks import StackForm
from marlspec.specs.audit import Audit
from marlspec.specs.base import Columns, TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.mapping import SpecMapping, leaves_of
from marlspec.specs.stack import LazyStackedTensorSpec

Container = TypeVar("Container", bound=CompositeSpec | LazyStackedTensorSpec)
Stack = TypeVar("Stack", bound=LazyStackedTensorSpec)


def layout_of(spec: TensorSpec) -> Layout[Leaf]:
    """The layout of a spec's values as it is now, with a column for each leaf of each kind."""
    return spec._columns()


def is_composite(spec: TensorSpec) -> bool:
    """Whether the values are tensordicts, as they are for a composite and for a stack of them."""
    return not spec._leaves_only


def entries_in(spec: CompositeSpec) -> Mapping[str, Any]:
    """The entries by name, not copied."""
    return spec._entries


def representatives_of(stack: LazyStackedTensorSpec) -> list[Any]:
    """A spec for each kind, equal to its members. Don't change them: they may stand for many."""
    return stack._representatives()


def variants_of(stack: LazyStackedTensorSpec) -> Kinds:
    """The kinds, split further where equal members list their keys in different orders."""
    return stack._variants()


def kinds_along(spec: TensorSpec, dim: int) -> Kinds:
    """The positions of a dim that isn't empty, sorted by their specs. `spec` may be dense."""
    alike = spec._alike_along(dim)
    return joined_by(alike, [spec._take(dim, kind[0])._signature() for kind in alike.members])


def composites_in(spec: SpecMapping) -> Sequence[CompositeSpec]:
    """One dense composite for each kind that a composite or a stack of them is made of."""
    return spec._parts()


def signature_of(spec: TensorSpec) -> Hashable:
    """A snapshot that is equal exactly for equal specs."""
    return spec._signature()


def free_ndim(spec: TensorSpec) -> int:
    """How many leading dims may be reshaped and indexed. The others hold options."""
    return spec._free_ndim


def lead_of(spec: TensorSpec, value: Any) -> Shape | None:
    """The dims that a value has in front of the spec's, if it tells."""
    return spec._lead(value)


def violations_of(spec: TensorSpec, value: Any) -> list[Violation]:
    """`spec.violations` for a value that must have no dims in front."""
    audit = Audit()
    spec._audit([value], Place(), audit)
    return audit.violations()


def keys_of(spec: TensorSpec) -> list[Key]:
    """The key of every leaf, exclusive ones too."""
    return list(dict.fromkeys(key for key, _ in leaves_of(spec)))


# These make new specs without changing any, so they outdate no cache.


def take(spec: TensorSpec, dim: int, position: int | list[int]) -> Any:
    """A copy of one position of any dim, also of a stack's."""
    return spec._take(dim, position)


def map_parts(spec: Container, change: Callable[[Any], Any]) -> Container:
    """A composite with each entry changed, or a stack with each kind changed."""
    return cast(Container, spec._each(change))


def with_entries(spec: CompositeSpec, entries: dict[str, Any]) -> CompositeSpec:
    """A composite of the same shape and device, with entries that are known to fit."""
    return spec._like(entries)


def with_kinds(stack: Stack, representatives: Sequence[Any], dim: int) -> Stack:
    """A stack with these members in place of each kind's."""
    return stack._of_kinds(representatives, dim)


def stack_of_kinds(representatives: Sequence[Any], kinds: Partition, dim: int) -> Any:
    """A lazy stack with a copy of each representative at the positions of its kind."""
    first = representatives[0]
    cls = LazyStackedCompositeSpec if is_composite(first) else LazyStackedTensorSpec
    return cls._of([spec._fork() for spec in representatives], kinds_of(kinds), dim)


def as_stack(spec: SpecMapping, dim: int) -> Any:
    """A new lazy stack whose members are the positions of a dim, of a composite or of a stack."""
    return spec._as_stack(dim)


def fitted(holder: CompositeSpec, spec: Any, key: Key) -> Any:
    """A spec, or a dict of them, in the shape and on the device of an entry of `holder`."""
    return holder._fitted(spec, key)


def merged(specs: Iterable[Any]) -> Any:
    """A new composite with the entries of all. What is lazy in one of them is lazy in it."""
    result, *others = specs
    result = result.clone()
    for spec in others:
        if isinstance(result, CompositeSpec) and not isinstance(spec, CompositeSpec):
            result = result._as_stack(spec.stack_dim)
        # Not `update`, which would outdate every cached schema although only `result` changes.
        result._update(spec, ())
    return result


def layout_with_groups(
    spec: Any, groups: Mapping[str, tuple[StackForm, Sequence[TensorSpec]]]
) -> Layout[Leaf]:
    """`layout_of`, with these entries as stacks of this form and one such member for each kind."""
    if not groups:
        return layout_of(spec)
    columns: Columns = []
    entries: dict[str, Node] = {}
    for name, entry in spec._entries.items():
        at = Place((name,))
        if name in groups:
            form, models = groups[name]
            parts = [model._node(place, columns) for model, place in zip(models, form.places(at))]
            entries[name] = StackNode(form, parts, at)
        else:
            entries[name] = entry._node(at, columns)
    return Layout(Record(entries, Place(), spec.shape, spec.device), columns)
