"""The transform that adds entries of a policy's own, such as a recurrent state."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from marlspec.envs.schema import keys_of, merged
from marlspec.envs.transforms.base import Transform
from marlspec.envs.transitions import where
from marlspec.specs.arrays import as_numbers
from marlspec.specs.base import Rows, TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.data import MISSING, describe, merge
from marlspec.specs.errors import Key, SpecError, show_key
from marlspec.specs.layout import Layout
from marlspec.specs.mapping import NestedKey, as_key
from marlspec.specs.place import Place


class TensorDictPrimer(Transform):
    """Adds entries to the observations, fills them at each reset, and carries them over steps.

    A value that the env or the policy writes under `"next"` takes the place of the carried one.

    Args:
        primers: The specs to add: a composite, a dict, or a stack with a member for each agent of
            the env's group. They are merged into the observation spec, and expanded to the env's
            batch size unless the composite already has that shape.
        random: Whether to fill with draws from the env's `generator`.
        default_value: What to fill with: a number, a function that returns the value, or a dict
            of these by key. By default, the spec's value nearest 0.
        reset_key: The entry of a reset's input that says which rows to fill.
        **specs: The primers, by name.

    >>> from marlspec import TransformedEnv, UnboundedContinuousTensorSpec, from_pettingzoo
    >>> primer = TensorDictPrimer(memory=UnboundedContinuousTensorSpec(2), default_value=1.0)
    >>> TransformedEnv(from_pettingzoo("mpe2.simple_v3"), primer).reset()["memory"]
    tensor([1., 1.])
    """

    def __init__(
        self,
        primers: Any = None,
        *,
        random: bool = False,
        default_value: Any = None,
        reset_key: NestedKey = "_reset",
        **specs: TensorSpec | Mapping[Any, Any],
    ) -> None:
        if primers is not None and specs:
            raise TypeError("expected the primers as one argument or by name, found both")
        if random and default_value is not None:
            raise ValueError("expected random=True or a default_value, found both")
        given: Any = specs if primers is None else primers
        is_composite = isinstance(given, CompositeSpec | LazyStackedCompositeSpec)
        self.primers = given.clone() if is_composite else CompositeSpec(given).clone()
        self.random, self.reset_key = random, as_key(reset_key)
        self._defaults = dict.fromkeys(keys_of(self.primers), default_value)
        if isinstance(default_value, Mapping):
            self._defaults = dict.fromkeys(self._defaults)
            for key, value in _by_key(default_value):
                if key not in self._defaults:
                    known = ", ".join(map(show_key, self._defaults))
                    raise KeyError(
                        f"default_value has key {show_key(key)}; the primers are: {known}"
                    )
                self._defaults[key] = value
        self._layout, self._prefix = Layout(self.primers), 0

    def transform_observation_spec(self, spec: Any) -> Any:
        primers = self.primers
        if isinstance(primers, LazyStackedCompositeSpec) and primers.shape != spec.shape:
            primers = CompositeSpec({self._group_for(primers): primers}, shape=primers.shape[:-1])
            self._prefix = 1
        if primers.shape != spec.shape:
            # Dims of the primers' own are kept behind the env's.
            primers = CompositeSpec(all=primers).expand(spec.shape)["all"]
            if isinstance(primers, CompositeSpec):
                primers.shape = spec.shape
        result = merged([spec, primers])
        self._layout = Layout(result.select(*keys_of(primers)))
        return result

    def forward(self, tensordict: Any) -> Any:
        lead = tuple(tensordict.batch_size[: max(tensordict.ndim - self._layout.spec.ndim, 0)])
        return merge(tensordict, self._fresh(lead))

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        fresh = self._fresh(())
        # The env itself keeps the rows that "_reset" leaves out.
        mask = None if self.reset_key == ("_reset",) else tensordict.get(self.reset_key, None)
        if mask is not None:
            rows = mask.squeeze(-1) if mask.ndim > tensordict.ndim else mask
            fresh = where(rows.bool(), fresh, tensordict)
        return merge(tensordict_reset, fresh)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        columns: list[Rows | None] = []
        for column, rows in enumerate(self._layout.split(tensordict)):
            if any(row is MISSING for row in rows):
                filled = self._fill(column, ())
                rows = [new if row is MISSING else row for row, new in zip(rows, filled)]
            columns.append(rows)
        return merge(next_tensordict, self._layout.join(columns), overwrite=False)

    def _group_for(self, stack: LazyStackedCompositeSpec) -> str:
        groups = self.parent.groups if self.parent is not None else {"agents": range(len(stack))}
        fitting = [name for name, ids in groups.items() if len(ids) == stack.shape[-1]]
        if len(fitting) != 1:
            raise SpecError(
                f"expected one group of {stack.shape[-1]} agents for the primers, found "
                f"{len(fitting)}: name it, as in TensorDictPrimer(agents=stack)"
            )
        return fitting[0]

    def _fresh(self, lead: tuple[int, ...]) -> Any:
        columns = [self._fill(i, lead) for i in range(len(self._layout.columns))]
        return self._layout.join(columns, lead)

    def _fill(self, column: int, lead: tuple[int, ...]) -> Rows:
        key, leaf, members = self._layout.columns[column]
        at, value = Place(key, lead, members), self._defaults[key[self._prefix :]]
        if self.random:
            return leaf._rand(at, None, self.parent and self.parent.generator)
        if value is None:
            return leaf._project(leaf._full(at, 0), at)
        values = [value() if callable(value) else value for _ in members]
        if leaf.dtype is None:
            return [leaf._wrap(each, lead) for each in values]  # type: ignore[attr-defined]
        rows = leaf._full(at, 0)
        for i, (row, each) in enumerate(zip(rows, values)):
            numbers = as_numbers(each)
            pairs = zip(reversed(numbers.shape), reversed(row.shape)) if numbers is not None else ()
            if numbers is None or numbers.ndim > row.ndim or any(a not in (1, b) for a, b in pairs):
                expected = f"expected a default_value that broadcasts to {tuple(row.shape)}"
                raise at.error(i, f"{expected}, found {describe(each)}")
            full = np.broadcast_to(numbers, row.shape)
            row.copy_(leaf._tensor(full[None], leaf.shape, leaf.dtype, at.only([i]))[0])
        return rows


def _by_key(values: Mapping[Any, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in values.items():
        key = above + as_key(name)
        yield from _by_key(value, key) if isinstance(value, Mapping) else [(key, value)]
