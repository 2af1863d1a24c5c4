"""The same operations on our lazy stack and on tensordict's, which must give the same.

Results join a pool, and the whole pool is compared after each write. So one that reaches a
copy, a view or a nested node on one side only is found. Two differences are allowed. A tensor that
is set may be copied, so each is used once. A reshape keeps each member in one piece and may copy,
so it is compared with a reshape of each member.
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
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, TensorDictBase

from marlspec.data.kinds import sorted_by
from marlspec.data.teams import in_kinds, kinds_in
from tests.data.teams import assert_same, in_blocks, outcome, parent_of, peek, rebuilt, team

pytestmark = pytest.mark.filterwarnings("ignore")

ORDERS = [(0, 1, 0, 1), (0, 0, 1), (1, 0, 0, 2, 0), (1, 1), (2,)]
KEYS = [
    *[("reward",), ("seen",), ("action",), ("lidar",), ("info",), ("arm",), ("new",), ("speed",)],
    *[("info", "speed"), ("info", "path"), ("info", "ammo"), ("info", "deep"), ("info", "new")],
    *[("info", "deep", "fuel"), ("arm", "grip"), ("new", "x"), ("reward", "x"), ("deep", "fuel")],
]
ALL = slice(None)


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
        return f"{name}{args}{options}", lambda td: getattr(td, name)(*args, **options)

    def read(self):
        key, nested, leaves = self.key(), self.flag(), self.flag()
        how = self.pick([{}, {}, {"as_list": True}, {"as_padded_tensor": True}])
        return self.pick(
            [
                self.call("get", key, **how),
                self.call("get", key, self.pick([None, 7, torch.zeros(())])),
                self.call("__getitem__", key),
                self.call("get_item_shape", key),
                self.call("is_empty"),
                (f"class of {key}", lambda td: td.entry_class(key).__name__),
                (f"keys {nested} {leaves}", lambda td: list(td.keys(nested, leaves))),
                (f"{key} in keys {nested} {leaves}", lambda td: key in td.keys(nested, leaves)),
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


def as_blocks(value, rng):
    """A copy whose lazy stacks are mostly in blocks, and may be sorted into finer kinds."""

    def regrouped(plain):
        kinds = kinds_in(plain)
        labels = kinds.by_member([i] * len(kind) for i, kind in enumerate(kinds.members))
        finer = sorted_by((label, rng.random() < 0.5) for label in labels)
        if rng.random() < 0.15 or not labels:
            return plain
        stack = in_kinds(plain, rng.choice([kinds, finer]), plain.stack_dim)
        stack._td_dim_name = plain._td_dim_name
        return stack

    return rebuilt(value, stack=regrouped)


def tensors_in(data):
    if isinstance(data, TensorDictBase):
        parts = peek(data) if isinstance(data, LazyStackedTensorDict) else data.values()
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [data] if isinstance(data, torch.Tensor) else []


def is_usable(data):
    """Whether `data` is small, and sound: tensordict itself can leave batch sizes that clash."""
    if isinstance(data, LazyStackedTensorDict):
        members = peek(data)
        return 0 < len(members) < 7 and min(data.shape) >= 0 and all(map(is_usable, members))
    if isinstance(data, torch.Tensor):
        return data.numel() < 200
    return type(data) is TensorDict and data.ndim < 6 and all(map(is_usable, data.values()))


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
        ours = parent_of(team(*form, device), rng.choice([None, device]))
        if ours.ndim and is_named:
            ours.names = ["run", "env", "time"][-ours.ndim :]
        plain = rebuilt(ours)
        note(f"team{form} on {device}, parent on {ours.device} with names {ours.names}")
        assert in_blocks(ours)
        self.pool = [(ours, plain), (ours["agents"], plain["agents"])]

    def choose(self, seed):
        self.rng.seed(seed + self.rng.getrandbits(32))
        usable = [i for i, (_, plain) in enumerate(self.pool) if is_usable(plain)]
        fast = [i for i in usable if in_blocks(self.pool[i][0])]
        if not usable or (not fast and self.rng.random() < 0.5):
            self.start(self.rng.getrandbits(32))
            return 0
        return self.rng.choice(usable + 3 * fast)

    def play(self, choice, seed):
        at = self.choose(seed)
        ours, plain = self.pool[at]
        name, call, *values = choice(Step(plain, self.rng))
        note(f"on {at} {tuple(plain.shape)}, in blocks {in_blocks(ours)}: {name}")
        found = outcome(call, ours, *(as_blocks(value, self.rng) for value in values))
        expected = outcome(call, plain, *values)
        assert_same(found, expected)
        assert (found is ours) == (expected is plain)
        is_write = choice not in (Step.read, Step.node, Step.join, Step.view, Step.twin)
        assert_same(*zip(*self.pool if is_write else [(ours, plain)]))
        if isinstance(expected, tuple) and expected:
            found, expected = found[-1], expected[-1]
        if isinstance(expected, TensorDictBase) and expected is not plain and is_usable(expected):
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
        if not in_blocks(ours) or type(ours) is TensorDict:
            return
        size, dim = plain.batch_size, plain.stack_dim
        before, after = (
            self.rng.choice([part, part[::-1], (math.prod(part),)])
            for part in (size[:dim], size[dim + 1 :])
        )
        note(f"on {at} {tuple(size)}: reshape to {before}, agents, {after}")
        found = ours.reshape(*before, size[dim], *after)
        assert in_blocks(found) and found.batch_size == (*before, size[dim], *after)
        for member, own in zip(found.unbind(len(before)), plain.tensordicts, strict=True):
            assert_same(*([x.flatten() for x in tensors_in(td)] for td in (member, own)))

    @rule(seed=seeds)
    def gradients(self, seed):
        at = self.choose(seed)
        pair, gradients = self.pool[at], []
        step = Step(pair[1], self.rng)
        key, value = step.key(), torch.rand(*step.team.batch_size, 1)
        name, call, *values = self.rng.choice([Step.view, Step.twin, Step.join, Step.node])(step)
        note(f"on {at}: gradients of {key} through {name}")
        for data in pair:
            weight = value.clone().requires_grad_()
            result = outcome(lambda td, x: call(td.clone().set(key, x), *values), data, weight * 2)
            with torch.no_grad():
                outcome(lambda td: td.get("agents", td).tensordicts, result)
            parts = result if isinstance(result, tuple) else [result]
            leaves = [x for part in parts for x in tensors_in(part) if x.requires_grad]
            loss = sum((i + 1) * x.square().sum() for i, x in enumerate(leaves)) + 0 * weight.sum()
            gradients.append(torch.autograd.grad(loss, weight))
        if name != "pickled":
            torch.testing.assert_close(*gradients)


TestBothStacks = BothStacks.TestCase
TestBothStacks.settings = settings(
    max_examples=settings().max_examples // 2, stateful_step_count=25
)
