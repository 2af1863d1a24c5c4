"""Between any data of a team, dense or lazy, and its values per kind."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.block_stack import BlockStack, dense_blocks, members_of, tensordict_of
from marlspec.data.blocks import Block, Values, named, regroup, stacked
from marlspec.data.errors import Place
from marlspec.data.kinds import Kinds, sorted_by
from marlspec.data.values import MISSING, describe, is_lazy, is_node

Needed = Callable[[], Collection[str] | None]


class _LazyEntries(Mapping[str, Any]):
    """Reads a lazy stack like a dict. An entry that doesn't stack is a list, by member."""

    def __init__(self, stack: Any) -> None:
        self._stack = stack
        self._parts = getattr(stack, "blocks", None) or list(map(entries_of, stack.tensordicts))
        self._names = dict.fromkeys(name for part in self._parts for name in part.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        stack, found = self._stack, [part.get(name, MISSING) for part in self._parts]
        if type(self._parts[0]) is Block:
            forms = {(v.shape[1:], v.dtype) if type(v) is Tensor else type(v) for v in found}
            if len(forms) == 1:
                return stack.get(name)
            pairs = zip(self._parts, found)
            return stack.kinds.by_member(
                [v] * len(p) if v is MISSING else members_of(v) for p, v in pairs
            )
        if all(is_node(value) or is_non_tensor(value) for value in found):
            return stack.get(name)
        whole = stacked(found)
        return found if whole is None else whole.movedim(0, stack.stack_dim)


def entries_of(value: Any) -> Mapping[str, Any] | None:
    """The entries of a tensordict or a dict; `None` for anything else."""
    if type(value) is dict:
        return value
    if type(value) is TensorDict:
        return dict(value.items())
    if is_lazy(value):
        return _LazyEntries(value)
    if is_node(value) or (isinstance(value, Mapping) and not is_non_tensor(value)):
        return dict(value.items())
    return None


def by_name(values: Values, at: Place, names: Collection[str] | None = None) -> dict[str, Values]:
    """The values of each entry that any of some tensordicts or dicts has.

    Entries other than `names`, if given, may be left out.
    """
    if type(values) is Block:
        return values.entries
    if len(values) == 1 and type(values) is list and type(values[0]) is TensorDict:
        return {name: [value] for name, value in values[0].items()}
    tables = []
    for i, value in enumerate(members_of(values)):
        table = {} if value is MISSING else entries_of(value)
        if table is None:
            raise at.error(i, f"expected a tensordict or a dict, found {describe(value)}")
        tables.append(table)
    found = dict.fromkeys(name for table in tables for name in table)
    wanted = found if names is None else [name for name in found if name in names]
    return {name: [table.get(name, MISSING) for table in tables] for name in wanted}


def split_team(data: Any, kinds: Kinds, axis: int, names: Needed | None = None) -> Sequence[Values]:
    """Each kind's part of a tensordict that has all members along `axis`. It makes none of them.

    `names` gives the entries that are needed, and is asked only if that can spare a copy.
    """
    if type(data) is TensorDict:
        return dense_blocks(data, kinds, axis)  # type: ignore[no-any-return]
    if type(data) is BlockStack and data.stack_dim == axis and (blocks := data.blocks) is not None:
        return (
            blocks if data.kinds is kinds else regroup(blocks, data.kinds, kinds, names and names())
        )
    return kinds.by_kind(data.unbind(axis))


def join_team(parts: Sequence[Values], kinds: Kinds, axis: int) -> BlockStack:
    """The inverse of `split_team`, as a lazy stack: in blocks, if they hold nothing but tensors."""
    blocks: Any = parts
    for part in parts:
        if type(part) is not Block or part.shape != blocks[0].shape or not part.is_whole():
            stack = BlockStack(*kinds.by_member(map(members_of, parts)), stack_dim=axis)
            stack.kinds = kinds
            return stack
    return BlockStack.of(kinds, blocks, axis)


def join_group(parts: Sequence[Block], kinds: Kinds, axis: int, *, lazy: bool) -> TensorDictBase:
    """`join_team`, or unless the group is `lazy`, a dense tensordict if the entries are alike."""
    if not lazy:
        (whole,) = regroup(parts, kinds, kinds.as_one)
        if isinstance(whole, Block) and _is_dense(whole):
            return dense_form(whole, axis)
    return join_team(parts, kinds, axis)


def _is_dense(values: Values) -> bool:
    """Whether `dense_form` would keep all of it."""
    if isinstance(values, Block):
        return all(map(_is_dense, values.entries.values()))
    return isinstance(values, Tensor) or all(map(is_non_tensor, values))


def gathered(values: Values) -> Values:
    """The values as tensors and blocks wherever the members are alike. Tensors may be copied."""
    if type(values) is Block:
        return values.like({name: gathered(inner) for name, inner in values.items()})
    if not isinstance(values, list):
        return values
    if not all(map(is_node, values)):
        whole = stacked(values)
        return values if whole is None else whole
    first = values[0]
    if len({value.batch_size for value in values}) > 1:
        return values
    entries = {name: gathered(inner) for name, inner in by_name(values, Place()).items()}
    return Block(entries, len(values), first.batch_size, first.device, named(first.names))


def dense_form(
    block: Block, axis: int, laid_out: Callable[[Tensor], Tensor] = Tensor.contiguous
) -> TensorDict:
    """A contiguous tensordict with the members along `axis`, less the entries that don't stack."""
    entries: dict[str, Any] = {}
    for name, values in block.entries.items():
        if isinstance(values, Tensor):
            entries[name] = laid_out(values.movedim(0, axis) if axis else values)
        elif type(values) is Block:
            entries[name] = dense_form(values, axis, laid_out)
        elif all(is_non_tensor(value) and value.shape == values[0].shape for value in values):
            entries[name] = NonTensorStack(*values, stack_dim=axis)
    shape, names = block.shape, block.names
    names = names and [*names[:axis], None, *names[axis:]]
    return tensordict_of(entries, (*shape[:axis], block.count, *shape[axis:]), block.device, names)


def kinds_in(stack: Any) -> Kinds:
    """The kinds of a lazy stack's members, as far as keys, shapes and dtypes tell them apart."""
    if type(stack) is BlockStack and stack.blocks is not None:
        return stack.kinds
    forms = list(map(_form, stack.tensordicts))
    known = getattr(stack, "kinds", None)
    if known is None or known.count != len(forms):
        return sorted_by(forms)
    return sorted_by(zip(known.numbers, forms))


def _form(value: Any) -> Hashable:
    if is_lazy(value):
        return value.stack_dim, tuple(map(_form, value.tensordicts))
    if is_node(value):
        entries = frozenset((name, _form(inner)) for name, inner in value.items())
        return value.batch_size, value.device, tuple(value.names), entries
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else value.shape


def in_kinds(data: TensorDictBase, kinds: Kinds, axis: int) -> TensorDictBase:
    """A team's data as a lazy stack in the blocks of these kinds, if it holds only like tensors.

    Otherwise a lazy stack stays as it is, and a dense tensordict is made a lazy stack of members.
    """
    if type(data) is BlockStack and data.kinds is kinds and data.blocks is not None:
        return data
    parts = split_team(data, kinds, axis)
    if is_lazy(data) and any(type(p) is list and not all(map(_has_only_tensors, p)) for p in parts):
        return data
    return join_team([gathered(part) for part in parts], kinds, axis)


def _has_only_tensors(value: Any) -> bool:
    if type(value) is TensorDict:
        return all(map(_has_only_tensors, value.values()))
    return type(value) is Tensor
