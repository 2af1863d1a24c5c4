"""The transform that adds entries of a policy's own, such as a recurrent state."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Key, SpecError, show_key
from marlspec.data.overlay import merge
from marlspec.data.shapes import Shape, concrete
from marlspec.data.steps import Step, over, where
from marlspec.data.teams import Values, holders, members_of, stacked
from marlspec.data.values import describe, payload, widened
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.interface import keys_of, layout_of, merged
from marlspec.specs.leaves.interface import drawn, encoded, nearest_zero
from marlspec.specs.mapping import NestedKey, as_key
from marlspec.transforms.base import StepTransform, require_same_forms
from marlspec.transforms.env import TransformedEnv


class TensorDictPrimer(StepTransform):
    """Adds entries to the observations, fills them at each reset, and carries them over steps.

    A value that the env or the policy writes under `"next"` takes the place of the carried one.
    If `"next"` is left over from the step before, as after `td.update(env.step_mdp(td))`, only the
    values that have changed since count as written.

    Specs under a group's name, as `env.groups` has it, add to that group. Any other name adds an
    entry at the root. A stack gives each agent an entry of its own size, and makes a dense group
    lazy throughout. A partial reset fills only the envs that restart.

    Describe one env: in a batch of 3, `h=spec` of shape `(3, 2)` gives `(3, 3, 2)`. A spec that has
    the batch's dim already goes in `CompositeSpec(h=spec, shape=(3,))`.

    Args:
        primers: The specs to add: a composite, a dict, or a stack with a member for each agent of
            the env's group. They are merged into the observation spec, and expanded to the env's
            batch size unless the composite already has that shape.
        random: Whether to fill with draws from the env's `generator`.
        default_value: What to fill with: a number, a function that returns the value, or a dict
            of these by key. By default, the spec's value nearest 0.
        reset_key: The entry of a reset's input that says which envs to fill.
        each_life: Whether to fill an agent's entries again when it starts a new life within an
            episode, if they are tensors or lists. If false, it inherits what its place held.
        **specs: The primers, by name.

    Raises:
        SpecError: When attached, if the env has one of the keys with another shape or dtype.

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
        each_life: bool = True,
        **specs: TensorSpec | Mapping[Any, Any],
    ) -> None:
        if primers is not None and specs:
            raise TypeError("expected the primers as one argument or by name, found both")
        if random and default_value is not None:
            raise ValueError("expected random=True or a default_value, found both")
        given: Any = specs if primers is None else primers
        is_composite = isinstance(given, CompositeSpec | LazyStackedCompositeSpec)
        self.primers = given.clone() if is_composite else CompositeSpec(given).clone()
        self.random, self.reset_key, self.each_life = random, as_key(reset_key), each_life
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
        self._layout, self._ndim, self._prefix = layout_of(self.primers), self.primers.ndim, 0
        self._latest: Step | None = None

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
        self._added = result.select(*keys_of(primers))
        self._layout, self._ndim = layout_of(self._added), result.ndim
        return result

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        require_same_forms(self, self._added)
        self._columns = self._stage.layout.under(keys_of(self._added))
        env._carried.append(self._layout)
        env._read_back.update(column.key for column in self._layout.columns)

    def forward(self, tensordict: Any) -> Any:
        lead = tuple(tensordict.batch_size[: max(tensordict.ndim - self._ndim, 0)])
        return merge(tensordict, self._fresh(lead))

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        filled = self._filled()
        # The env itself keeps the data of those that "_reset" leaves out.
        mask = None if self.reset_key == ("_reset",) else now.tensordict().get(self.reset_key, None)
        if mask is not None:
            chosen = mask.squeeze(-1) if mask.ndim > self._ndim else mask
            filled = where(chosen.bool(), filled, now)
        return over(fresh, filled)

    def _on_step(self, now: Step, after: Step) -> Step:
        schema = self._stage
        now, after = schema.form.read(now), schema.form.read(after)
        found = schema.values(now, self._columns)
        carried = schema.step(found)
        if len(found) < len(self._columns) or any(len(holders(x)) < len(x) for x in found.values()):
            carried = over(self._filled(), carried)
        if self._latest is not None and schema.is_a_result(now.next):
            unwritten = self._unchanged(self._latest, after)
            after = schema.write(after, schema.values(carried, unwritten))
        self._latest = self._after_births(now, over(carried, after))
        return self._latest

    def _unchanged(self, old: Step, new: Step) -> list[int]:
        before, after = (self._stage.values(step, self._columns) for step in (old, new))
        return [i for i in before if i in after and _equal(before[i], after[i])]

    def _after_births(self, now: Step, after: Step) -> Step:
        """The result, with the tensors and lists of any agents who arrive filled again."""
        schema, born = self._stage, {}
        for i in self._columns if self.each_life else ():
            rows = schema.kind_of[i].arrivals(now, after)
            if rows is not None and schema.columns[i].leaf.dtype is not None and rows.any():
                born[i] = rows
        if not born:
            return after
        filled, refilled = self._filled(), {}
        for i, rows in born.items():
            old, new = schema.get(after, i), schema.get(filled, i)
            if old is not None and new is not None:
                refilled[i] = new.where(widened(rows, old), old)
        return schema.write(after, refilled)

    def _filled(self) -> Step:
        return self._stage.form.split(self._fresh(()))

    def _cut_graph(self) -> None:
        self._latest = self._latest and self._latest.detached()

    def _group_for(self, stack: LazyStackedCompositeSpec) -> str:
        groups = self.parent.groups if self.parent is not None else {"agents": range(len(stack))}
        fitting = [name for name, ids in groups.items() if len(ids) == stack.shape[-1]]
        if len(fitting) != 1:
            raise SpecError(
                f"expected one group of {stack.shape[-1]} agents for the primers, found "
                f"{len(fitting)}: name it, as in TensorDictPrimer(agents=stack)"
            )
        return fitting[0]

    def _fresh(self, lead: Shape) -> Any:
        columns = {i: self._fill(i, lead) for i in range(len(self._layout.columns))}
        return self._layout.join(columns, lead)

    def _fill(self, column: int, lead: Shape) -> Values:
        key, leaf, members = self._layout.columns[column]
        at, value = self._layout.columns[column].at(lead), self._defaults[key[self._prefix :]]
        if self.random:
            return drawn(leaf, at, None, self.parent and self.parent.generator)
        if value is None:
            return nearest_zero(leaf, at)
        values = [value() if callable(value) else value for _ in members]
        if leaf.dtype is None:
            return [encoded(leaf, each, at) for each in values]
        shape, own = (*lead, *concrete(leaf.shape)), []
        for i, each in enumerate(values):
            numbers = _broadcast(each, shape)
            if numbers is None:
                expected = f"expected a default_value that broadcasts to {shape}"
                raise at.error(i, f"{expected}, found {describe(each)}")
            own.append(encoded(leaf, numbers, at.only([i])))
        return torch.stack(own)


def _broadcast(value: object, shape: Shape) -> np.ndarray | None:
    """A value as numbers of this shape, or `None` if it can't be."""
    numbers = as_numbers(value)
    with suppress(ValueError):
        return None if numbers is None else np.broadcast_to(numbers, shape)
    return None


def _equal(a: Values, b: Values) -> bool:
    first, second = stacked(a), stacked(b)
    if first is not None and second is not None:
        return first.dtype is second.dtype and torch.equal(first, second)
    pairs = zip(members_of(a), members_of(b))
    # Objects that hold arrays don't say whether they are equal.
    with suppress(ValueError, RuntimeError):
        return all(
            torch.equal(x, y) if isinstance(x, Tensor) else np.array_equal(payload(x), payload(y))
            for x, y in pairs
        )
    return False


def _by_key(values: Mapping[Any, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in values.items():
        key = above + as_key(name)
        yield from _by_key(value, key) if isinstance(value, Mapping) else [(key, value)]
