"""The same operations on our lazy stack and on tensordict's, which must give the same.

Results join a pool, and the whole pool is compared after each write. So one that reaches a copy,
a view or a nested node on one side only is found. Where ours differs on purpose, `play` says how.
"""

import math
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    lazy_stack,
)

import marlspec as ms
from marlspec.data.group_stack import GroupStack, UnevenKeyError, grouped
from tests.data.teams import assert_same, is_group, outcome, parent_of, rebuilt, team, with_lists

pytestmark = pytest.mark.filterwarnings("ignore")

ORDERS = [(0, 1, 0, 1), (0, 0, 1), (1, 0, 0, 2, 0), (1, 1), (2,)]
KEYS = [
    *[("reward",), ("seen",), ("action",), ("lidar",), ("info",), ("arm",), ("new",), ("speed",)],
    ("units",),
    *[("info", "speed"), ("info", "path"), ("info", "ammo"), ("info", "deep"), ("info", "new")],
    *[("info", "deep", "fuel"), ("arm", "grip"), ("new", "x"), ("reward", "x"), ("deep", "fuel")],
]
ALL = slice(None)


def holders(data):
    """The ordinary tensordicts that data is made of, at its top."""
    if isinstance(data, LazyStackedTensorDict):
        return [holder for member in data.tensordicts for holder in holders(member)]
    return [data]


def entries_under(data, key):
    """Each member's entry, or `None`."""
    found = holders(data)
    for name in key:
        found = [node.get(name) if type(node) is TensorDict else None for node in found]
        found = [x for node in found for x in (holders(node) if is_stack(node) else [node])]
    return found


def is_stack(value):
    return isinstance(value, LazyStackedTensorDict) and not is_non_tensor(value)


def has_all(data, key):
    """Whether all members have the key, and one sort of entry under it."""
    return {type(entry) for entry in entries_under(data, key)} in ({torch.Tensor}, {TensorDict})


def is_listed(data, key):
    """Ours lists a key that any member has. The plain class is held to that by its members."""
    if is_group(data):
        return key in data.keys(True)
    return any(entry is not None for entry in entries_under(data, key))


def keys_of(data, leaves_only):
    if is_group(data):
        listed = data.keys(True, leaves_only)
        return {key if isinstance(key, tuple) else (key,) for key in listed}
    keys = set()
    for holder in holders(data):
        for name, entry in holder.items():
            is_node = is_stack(entry) or type(entry) is TensorDict
            keys |= {(name, *key) for key in keys_of(entry, leaves_only)} if is_node else set()
            keys |= {(name,)} if isinstance(entry, torch.Tensor) or not leaves_only else set()
    return keys


def is_uneven(data):
    """Whether any members differ in keys, shapes or dtypes."""
    for key in keys_of(rebuilt(data), False):
        found = entries_under(data, key)
        if len({(type(x), getattr(x, "shape", 0), getattr(x, "dtype", 0)) for x in found}) > 1:
            return True
    return False


def like_ours(plain, ours):
    """A result of the plain class, which may be dense, with lazy stacks where ours has them."""
    if not all(is_stack(x) or type(x) is TensorDict for x in (plain, ours)):
        return plain
    if is_stack(ours) and ours.shape == plain.shape:
        members = map(like_ours, plain.unbind(ours.stack_dim), ours.tensordicts)
        return lazy_stack(list(members), ours.stack_dim)
    if is_stack(plain) or is_stack(ours):
        return plain
    entries = {name: like_ours(entry, ours.get(name)) for name, entry in plain.items()}
    return TensorDict._new_unsafe(entries, plain.batch_size, plain.device)


def assert_alike(ours, plain):
    """In keys, shapes and values. Ours has one set of dim names for all its nested nodes."""
    assert_same(ours, like_ours(plain, ours), ignored=("name", "names", "locked"))


class Step:
    """Chooses an operation and its arguments. The methods give a name, a function and arguments."""

    def __init__(self, plain, rng):
        self.plain, self.rng, self.pick = plain, rng, rng.choice
        self.is_parent = type(plain) is TensorDict and "agents" in plain.keys()
        self.team = plain.get("agents") if self.is_parent else plain

    def key(self):
        key = self.pick(KEYS)
        return ("agents", *key) if self.is_parent else key

    def keys(self):
        return [self.key() for _ in range(self.pick([0, 1, 1, 2, 3]))]

    def flag(self, chance=0.5):
        return self.rng.random() < chance

    def dim(self, spare=0):
        ndim = self.plain.ndim + spare
        return ndim if self.flag(0.03) or not ndim else self.rng.randrange(-ndim, ndim)

    def index(self):
        items, stack_dim = [], getattr(self.plain, "stack_dim", None)
        for dim, n in enumerate(self.plain.batch_size):
            rows = self.rng.sample(range(n), min(n, 2))
            mask = torch.tensor([self.flag(0.7) for _ in range(n)], dtype=torch.bool)
            usual = [
                ALL,
                ALL,
                0,
                -1,
                slice(1, None),
                slice(None, None, 2),
                torch.tensor(rows),
                mask,
            ]
            rare = [
                n,
                rows,
                np.array(rows),
                torch.tensor([rows]),
                torch.tensor(0),
                slice(0),
                [-1, 0],
                [n],
            ]
            item = self.pick(rare if self.flag(0.2) else usual)
            items += [None] * self.flag(0.08) + [
                ALL if dim == stack_dim and self.flag(0.9) else item
            ]
        cut = self.rng.randint(0, len(items))
        items = self.pick([items, items[:cut], [..., *items[cut:]], [*items[:cut], ...]])
        if self.flag(0.08):
            return torch.rand(self.plain.batch_size[: self.pick([1, 2])]) < 0.7
        return items[0] if len(items) == 1 and self.flag() else tuple(items)

    def tensor(self, lead):
        size = (*lead, *self.pick([(), (1,), (1,), (2,)]))
        return (torch.rand(size[self.flag(0.05) :]) * 9).to(self.pick([torch.float32] * 5 + [int]))

    def like(self, data):
        """Data of this form, with new values and perhaps fewer keys."""
        data = rebuilt(data, lambda x: (torch.rand(x.shape) * 9).to(x.dtype))
        return data.exclude(*self.keys()) if self.flag(0.3) else data

    def dense(self, size):
        data = TensorDict(batch_size=size, device=self.pick([None, "cpu"]))
        for key in self.rng.sample(
            [("reward",), ("info", "speed"), ("new", "x")], self.pick([1, 2])
        ):
            data[key] = torch.rand(*size, 1) if key == ("reward",) else torch.rand(size)
        return data

    def source(self, target):
        if self.flag(0.6):
            return self.like(target)
        is_parent = type(target) is TensorDict and "agents" in target.keys()
        data = self.dense((target.get("agents") if is_parent else target).batch_size)
        return TensorDict(agents=data, batch_size=target.batch_size) if is_parent else data

    def call(self, name, *args, **options):
        def call(td):
            return getattr(td, name)(*args, **options)

        call.key = args and (args[0] if isinstance(args[0], tuple) else args[:1])
        return f"{name}{args}{options}", call

    def read(self):
        key, leaves = self.key(), self.flag()
        how = self.pick([{}, {}, {"as_list": True}, {"as_padded_tensor": True}])
        return self.pick(
            [
                self.call("get", key, **how),
                self.call("get", key, self.pick([None, 7, torch.zeros(())])),
                self.call("__getitem__", key),
                (f"{key} in it", lambda td: is_listed(td, key)),
                (f"class of {key}", lambda td: has_all(td, key) and td.entry_class(key).__name__),
                (f"keys {leaves}", lambda td: keys_of(td, leaves)),
                ("state", lambda td: (td.names, td.device, td.is_locked, td.is_shared())),
            ]
        )

    def node(self):
        key = self.pick([("info",), ("info",), ("info", "deep"), ("deep",), ()])
        return self.call("get", ("agents", *key) if self.is_parent else key or "info")

    def twin(self):
        return self.pick(
            [
                self.call("copy"),
                self.call("clone"),
                self.call("select", *self.keys(), strict=self.flag(0.3)),
                self.call("exclude", *self.keys()),
                self.call("exclude", *self.keys()),
                self.call("to", self.pick(["cpu", torch.float64])),
                self.call(self.pick(["detach", "empty"])),
                ("zeros_like", torch.zeros_like),
                ("pickled", lambda td: pickle.loads(pickle.dumps(td)).clone()),
            ]
        )

    def view(self):
        size, dim = self.plain.batch_size, self.dim()
        n = size[dim] if dim < len(size) else 1
        wider = [2] * self.flag() + [max(n, self.pick([1, 2])) for n in size]
        # The plain class expands like members to a dense copy, where ours stays in blocks.
        stays_lazy = len({frozenset(td.keys()) for td in getattr(self.team, "tensordicts", ())}) > 1
        return self.pick(
            [
                *[self.call("__getitem__", self.index())] * 5,
                self.call("permute", self.rng.sample(range(len(size)), len(size))),
                self.call("transpose", dim, self.dim()),
                self.call("unsqueeze", self.dim(1)),
                self.call("squeeze", *[dim] * self.flag(0.8)),
                self.call("expand", wider) if stays_lazy else self.call("copy"),
                self.call("unbind", dim),
                self.call("split", self.pick([1, 2, [1, n - 1], [0, n], [n, 1]]), dim),
                self.call("chunk", 2, dim),
            ]
        )

    def join(self):
        join = self.pick([torch.cat, torch.cat, torch.stack])
        dim = self.dim(join is torch.stack)
        return f"{join.__name__} {dim}", lambda td, x: join([td, x], dim), self.like(self.plain)

    def set(self):
        key, size, inplace = self.key(), self.team.batch_size, self.flag(0.3)
        value = self.tensor(size) if self.flag(0.7) else self.source(self.team)
        if self.flag(0.1):
            lists = with_lists(TensorDict(batch_size=size))["units"]
            return (
                self.call("set", key, lists)
                if size.numel() and len(size) > 1
                else self.call("copy")
            )
        if self.flag(0.04):
            return self.call("set", key, NonTensorData("text", batch_size=size))
        if self.flag(0.2):
            return f"set_ {key} {value.shape}", lambda td, x: td.set_(key, x), value
        return f"set {key} {value.shape} {inplace}", lambda td, x: td.set(key, x, inplace), value

    def update(self):
        how = {"inplace": self.flag(0.3), "clone": self.flag(0.2)}
        if self.flag(0.15):
            key, value = self.key(), self.tensor(self.team.batch_size)
            return f"update {key} {how}", lambda td, x: td.update({key: x}, **how), value
        if self.flag(0.1):
            return (
                f"update dict {how}",
                lambda td, x: td.update(dict(x.items()), **how),
                self.source(self.plain),
            )
        if self.flag(0.1):
            return "update_", lambda td, x: td.update_(x), self.source(self.plain)
        return f"update {how}", lambda td, x: td.update(x, **how), self.source(self.plain)

    def assign(self):
        index, name = self.index(), self.pick(["__setitem__", "__setitem__", "update_at_"])
        try:
            value = self.source(self.plain[index])
        except Exception:
            value = self.like(self.plain)
        if name == "update_at_":
            return f"{name} {index}", lambda td, x: td.update_at_(x, index), value
        return f"{name} {index}", lambda td, x: td.__setitem__(index, x), value

    def remove(self):
        return self.pick(
            [
                self.call("del_", self.key()),
                self.call("pop", self.key(), None),
                self.call("exclude", *self.keys(), inplace=True),
                self.call("select", *self.keys(), self.key(), inplace=True, strict=self.flag(0.3)),
            ]
        )

    def rename(self):
        names = self.rng.sample(
            ["env", "time", "agent", "x", *[None] * 9][: 5 + self.plain.ndim], self.plain.ndim
        )
        return self.pick(
            [
                self.call("__setattr__", "names", names),
                self.call("__setattr__", "names", None),
                self.call("refine_names", *names),
                self.call("rename", *names),
            ]
        )

    def per_member(self):
        """What makes members, after which the twins of this stack must still follow it."""
        key, i = self.pick(KEYS), self.pick([0, -1])

        def member(td):
            stack = td.get("agents") if self.is_parent else td
            return stack.tensordicts[i] if isinstance(stack, LazyStackedTensorDict) else stack

        return self.pick(
            [
                (f"member {i}", member),
                (f"member {i} {key} += 1", lambda td: member(td)[key].add_(1) is None),
                (
                    f"member {i} {key} = 1",
                    lambda td: member(td).set(key, torch.ones(member(td).shape)),
                ),
                ("apply", lambda td: td.apply(lambda x: x - x.flatten()[:1].sum())),
                ("add", lambda td, x: td + x, self.like(self.plain)),
                self.call(self.pick(["lock_", "unlock_", "zero_", "clear_device_"])),
                self.call("rename_key_", self.key(), self.key()),
            ]
        )


def as_groups(value, rng):
    """A copy whose lazy stacks are mostly groups, and may be sorted into finer kinds."""

    def regrouped(plain):
        stack = plain if rng.random() < 0.15 else grouped(plain)
        if type(stack) is GroupStack and rng.random() < 0.5:
            stack.group.split_kinds([rng.random() < 0.5 for _ in plain.tensordicts])
        return stack

    return rebuilt(value, stack=regrouped)


def tensors_in(data):
    if isinstance(data, TensorDictBase):
        parts = data.tensordicts if isinstance(data, LazyStackedTensorDict) else data.values()
        return [tensor for part in parts for tensor in tensors_in(part)]
    if isinstance(data, ms.Ragged):
        return [data.values()]
    return [data] if isinstance(data, torch.Tensor) else []


def is_usable(data):
    """Whether `data` is small, and sound: tensordict itself can leave batch sizes that clash."""
    if isinstance(data, LazyStackedTensorDict):
        members = data.tensordicts
        return 0 < len(members) < 7 and min(data.shape) >= 0 and all(map(is_usable, members))
    if isinstance(data, torch.Tensor):
        return data.numel() < 200
    return type(data) is TensorDict and data.ndim < 6 and all(map(is_usable, data.values()))


def is_tensordict(value):
    return isinstance(value, TensorDictBase)


def is_error(result):
    return isinstance(result, type) and issubclass(result, Exception)


def is_key(key):
    return bool(key) and all(isinstance(name, str) for name in key)


def may_copy(name):
    """Where ours may part from memory or members that the plain class goes on sharing.

    An entry that is set in one member is copied together with the other members' entries. An index
    that lists members copies them, as it does for a dense tensordict.
    """
    sets_a_member = (
        name.startswith(("update", "rename_key_", "set ", "__setitem__")) or " = 1" in name
    )
    return sets_a_member or (name.startswith(("__getitem__", "expand", "squeeze")) and "[" in name)


def has_lists(data):
    """Ours refuses arithmetic and writes on them even where a member's list is a plain tensor."""
    if type(data) is GroupStack:
        return any(map(has_lists, data.group.tensordicts))
    if is_stack(data) or type(data) is TensorDict:
        return any(has_lists(entry) for node in holders(data) for entry in node.values())
    return isinstance(data, ms.Ragged)


# Arguments come from a seed, since Hypothesis would spend most of the time on drawing them.
seeds = st.integers(0, 2**32)


class BothStacks(RuleBasedStateMachine):
    @initialize(seed=seeds)
    def start(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        lead, shape = rng.choice([(), (3,), (3,), (2, 3), (1, 2)]), rng.choice([(), (), (2,)])
        form = rng.choice(ORDERS), lead, shape, rng.randint(0, len(shape))
        device, is_named = rng.choice([None, "cpu"]), rng.random() < 0.4
        stack = team(*form, device)
        if (lead or shape) and rng.random() < 0.3:
            stack = with_lists(stack)
        ours = parent_of(stack, rng.choice([None, device]))
        if ours.ndim and is_named:
            ours.names = ["run", "env", "time"][-ours.ndim :]
        plain = rebuilt(ours)
        note(f"team{form} on {device}, parent on {ours.device} with names {ours.names}")
        assert is_group(ours)
        self.pool = [(ours, plain), (ours["agents"], plain["agents"])]

    def choose(self, seed):
        self.rng.seed(seed + self.rng.getrandbits(32))
        usable = [i for i, (_, plain) in enumerate(self.pool) if is_usable(plain)]
        fast = [i for i in usable if is_group(self.pool[i][0])]
        if not usable or (not fast and self.rng.random() < 0.5):
            self.start(self.rng.getrandbits(32))
            return 0
        return self.rng.choice(usable + 3 * fast)

    def play(self, choice, seed):
        at = self.choose(seed)
        ours, plain = self.pool[at]
        name, call, *values = choice(Step(plain, self.rng))
        note(f"on {at} {tuple(plain.shape)}, in blocks {is_group(ours)}: {name}")
        found = outcome(call, ours, *(as_groups(value, self.rng) for value in values))
        expected = outcome(call, plain, *values)
        is_write = choice not in (Step.read, Step.node, Step.join, Step.view, Step.twin)
        if found is UnevenKeyError:
            # The plain class gives a default for such a key, promotes its dtype, or drops it.
            assert is_uneven(plain) or any(map(is_uneven, filter(is_tensordict, values)))
        if is_error(found) or is_error(expected):
            is_refused = found is UnevenKeyError or name.startswith(("split", "stack"))
            assert is_refused or is_error(expected) or has_lists(ours), f"{found} for {expected}"
            if is_write:  # How far it got is not defined.
                self.start(self.rng.getrandbits(32))
            return
        if (
            name.startswith(("get", "__getitem__", "pop"))
            and is_key(call.key)
            and is_stack(found)
            and not has_all(plain, call.key)
        ):
            return  # A node that only some have, which the plain class doesn't give.
        if isinstance(expected, tuple) and expected and is_tensordict(expected[0]):
            assert [part.shape for part in found] == [part.shape for part in expected]
            found, expected = found[-1], expected[-1]
        if is_tensordict(expected) and not expected.numel():
            assert found.shape == expected.shape  # The plain class has lost its members.
            return
        assert_alike(found, expected)
        assert (found is ours) == (expected is plain) or not is_write
        for pair in self.pool if is_write else [(ours, plain)]:
            assert_alike(*pair)
        if is_write and may_copy(name):
            self.pool = [(ours, plain)]
            return
        if isinstance(expected, TensorDictBase) and expected is not plain and is_usable(expected):
            if choice is Step.join or (choice is not Step.node and may_copy(name)):
                found, expected = found.clone(), expected.clone()
            elif choice is not Step.node:
                # Ours shares tensors, as a dense one does, where the plain class shares members.
                found, expected = found.copy(), expected.copy()
            self.pool.append((found, expected))
            note(f"    gives {len(self.pool) - 1}")
            if len(self.pool) > 5:
                del self.pool[dropped := self.rng.randrange(5)]
                note(f"    drops {dropped}")

    @rule(seed=seeds, choice=st.sampled_from([Step.read, Step.read, Step.node, Step.join]))
    def read(self, seed, choice):
        self.play(choice, seed)

    @rule(seed=seeds, choice=st.sampled_from([Step.twin, Step.view]))
    def share(self, seed, choice):
        self.play(choice, seed)

    @rule(seed=seeds, choice=st.sampled_from([Step.set, Step.update, Step.assign]))
    def write(self, seed, choice):
        self.play(choice, seed)

    @rule(seed=seeds, choice=st.sampled_from([Step.remove, Step.rename, Step.per_member]))
    def edit(self, seed, choice):
        self.play(choice, seed)

    @rule(seed=seeds)
    def share_then_write(self, seed):
        self.play(self.rng.choice([Step.twin, Step.view, Step.node]), seed)
        self.play(self.rng.choice([Step.set, Step.update, Step.assign, Step.per_member]), seed)

    @rule(seed=seeds)
    def reshape(self, seed):
        at = self.choose(seed)
        ours, plain = self.pool[at]
        if not is_group(ours) or type(ours) is TensorDict:
            return
        size, dim = plain.batch_size, plain.stack_dim
        before, after = (
            self.rng.choice([part, part[::-1], (math.prod(part),)])
            for part in (size[:dim], size[dim + 1 :])
        )
        note(f"on {at} {tuple(size)}: reshape to {before}, agents, {after}")
        found = ours.reshape(*before, size[dim], *after)
        assert is_group(found) and found.batch_size == (*before, size[dim], *after)
        for member, own in zip(found.unbind(len(before)), plain.tensordicts, strict=True):
            assert_same(*([x.flatten() for x in tensors_in(td)] for td in (member, own)))

    @rule(seed=seeds)
    def gradients(self, seed):
        at = self.choose(seed)
        pair, gradients = self.pool[at], []
        step = Step(pair[1], self.rng)
        key, value = step.key(), torch.rand(*step.team.batch_size, 1)
        scale = self.rng.choice([None, "reward", "lidar"])

        def with_weight(td, weight):
            td = td.clone().set(key, weight * 2)
            for member in holders(td.get("agents", td))[-1:] if scale else ():
                if scale in member.keys():
                    member[scale].mul_(weight.sum())
            return td

        name, call, *values = self.rng.choice([Step.view, Step.twin, Step.join, Step.node])(step)
        note(f"on {at}: gradients of {key} through {name}")
        for data in pair:
            weight = value.clone().requires_grad_()
            result = outcome(lambda td, x: call(with_weight(td, x), *values), data, weight)
            if is_error(result):  # The plain class's members take no write in place with gradients.
                return
            with torch.no_grad():
                outcome(lambda td: td.get("agents", td).tensordicts, result)
            parts = result if isinstance(result, tuple) else [result]
            leaves = [x for part in parts for x in tensors_in(part)]
            loss = sum((i + 1) * x.square().sum() for i, x in enumerate(leaves)) + 0 * weight.sum()
            gradients.append(torch.autograd.grad(loss, weight))
        if name != "pickled":
            torch.testing.assert_close(*gradients)


TestBothStacks = BothStacks.TestCase
TestBothStacks.settings = settings(
    max_examples=settings().max_examples // 2, stateful_step_count=25
)
