"""The transform that adds entries of a policy's own, such as a recurrent state."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec.data.arrays import as_numbers
from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Values, stacked
from marlspec.data.errors import Key, SpecError, show_key
from marlspec.data.layout import Found, holders
from marlspec.data.overlay import merge, where
from marlspec.data.recorder import copied
from marlspec.data.shapes import concrete
from marlspec.data.values import MISSING, describe, payload
from marlspec.envs.transforms.base import Transform
from marlspec.envs.transforms.clashes import report_clashes
from marlspec.envs.transforms.env import TransformedEnv
from marlspec.envs.transforms.flag_guard import FlagGuard
from marlspec.envs.transforms.newcomers import Newcomers
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.interface import keys_of, layout_of, merged
from marlspec.specs.leaves.interface import drawn, encoded, nearest_zero
from marlspec.specs.mapping import NestedKey, as_key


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
        reset_key: The entry of a reset's input that says which envs to fill.
        each_life: Whether to fill an agent's entries again when it starts a new life within an
            episode, if they are tensors of a fixed shape. By default they are carried on, with a
            warning if they aren't as at a reset.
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
        each_life: bool | None = None,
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
        self._given: Found = {}
        self._copies: Found = {}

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
        before = env._schema
        super()._attach(env)
        report_clashes(type(self).__name__, before, self._stage, self._added)
        self._newcomers = Newcomers(self._stage, keys_of(self._added))
        self._ignores_births = self.each_life is False
        flags = () if self._ignores_births else self._newcomers.flags
        self._guard = FlagGuard(env.base_env, self._stage.layout, flags)
        env._carried.append(self._layout)
        env._read_back.update(column.key for column in self._layout.columns)

    def forward(self, tensordict: Any) -> Any:
        lead = tuple(tensordict.batch_size[: max(tensordict.ndim - self._ndim, 0)])
        return merge(tensordict, self._fresh(lead))

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        fresh = self._fresh(())
        # The env itself keeps the data of those that "_reset" leaves out.
        mask = None if self.reset_key == ("_reset",) else tensordict.get(self.reset_key, None)
        if mask is not None:
            chosen = mask.squeeze(-1) if mask.ndim > tensordict.ndim else mask
            fresh = where(chosen.bool(), fresh, tensordict)
        return self._guard(merge(tensordict_reset, fresh))

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        layout, written = self._layout, tensordict.get("next", None)
        carried = layout.split(tensordict)
        for i, column in enumerate(layout.columns):
            own = carried.get(i, [MISSING] * len(column.members))
            if len(holders(own)) < len(own):
                pairs = zip(members_of(own), members_of(self._fill(i, ())))
                carried[i] = [new if old is MISSING else old for old, new in pairs]
        if self._stage.is_a_step(written):
            left = self._left_over(layout.split(written), layout.split(next_tensordict), carried)
            next_tensordict = merge(next_tensordict, copied(layout.join(left)))
        result = merge(next_tensordict, copied(layout.join(carried)), overwrite=False)
        result = self._guard(self._after_births(tensordict, result))
        self._given = layout.split(result)
        self._copies = layout.split(copied(layout.join(self._given)))
        return result

    def _after_births(self, before: Any, after: Any) -> Any:
        born = {} if self._ignores_births else self._newcomers.born(before, after)
        if not born:
            return after
        if self.each_life:
            return self._newcomers.filled(after, born, self._fresh(()))
        # Drawing values just to compare them would change all later draws.
        is_drawn = self.random or any(map(callable, self._defaults.values()))
        keys = [self._stage.columns[i].key for i in born]
        if keys := keys if is_drawn else self._newcomers.inherited(after, born, self._fresh(())):
            self._ignores_births = True
            warnings.warn(
                f"an agent arrived and inherited what its place held under {show_key(keys[0])}: "
                "give the primer each_life=True to fill that afresh, or False if this is meant",
                stacklevel=2,
            )
        return after

    def _left_over(self, written: Found, following: Found, carried: Found) -> Found:
        """The carried values of those columns for which `"next"` is just that of the step before.

        `td.update(env.step_mdp(td))` leaves it there, and it must not pass for a policy's writing.
        """
        found: Found = {}
        for i, copy in self._copies.items():
            if i not in written or not _equal(following[i], copy) or _equal(carried[i], copy):
                continue
            if _address(written[i]) == _address(self._given[i]):
                found[i] = carried[i]
            else:
                warnings.warn(
                    f"key {show_key(self._layout.columns[i].key)} changed, but 'next' holds its "
                    "value of the step before, and that goes on: pass what step_mdp returns",
                    stacklevel=2,
                )
        return found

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
        columns = {i: self._fill(i, lead) for i in range(len(self._layout.columns))}
        return self._layout.join(columns, lead)

    def _fill(self, column: int, lead: tuple[int, ...]) -> Values:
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
            numbers = as_numbers(each)
            pairs = zip(reversed(numbers.shape), reversed(shape)) if numbers is not None else ()
            if (
                numbers is None
                or numbers.ndim > len(shape)
                or any(a not in (1, b) for a, b in pairs)
            ):
                expected = f"expected a default_value that broadcasts to {shape}"
                raise at.error(i, f"{expected}, found {describe(each)}")
            own.append(encoded(leaf, np.broadcast_to(numbers, shape), at.only([i])))
        return torch.stack(own)


def _equal(a: Values, b: Values) -> bool:
    first, second = stacked(a), stacked(b)
    if first is not None and second is not None:
        return first.dtype is second.dtype and torch.equal(first, second)
    pairs = list(zip(members_of(a), members_of(b)))
    if len(pairs) > 1:
        return all(_equal([x], [y]) for x, y in pairs)
    return (
        first is None
        and second is None
        and repr(payload(pairs[0][0])) == repr(payload(pairs[0][1]))
    )


def _address(values: Values) -> int:
    first = members_of(values)[0]
    return first.data_ptr() if isinstance(first, Tensor) else id(first)


def _by_key(values: Mapping[Any, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in values.items():
        key = above + as_key(name)
        yield from _by_key(value, key) if isinstance(value, Mapping) else [(key, value)]
