"""Groups, their twins of tensordict's plain class, and ways to look at both."""

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_non_tensor

import marlspec as ms
from marlspec.data.group_stack import GroupStack


def agent(kind, shape=(), device=None):
    """Kind 0, 1 or 2, with shared, ragged and exclusive keys at the top and in nested nodes."""

    def floats(*size):
        return ms.BoundedTensorSpec(-1, 1, (*shape, *size))

    def node(**entries):
        return ms.CompositeSpec(entries, shape=shape, device=device)

    info = node(speed=floats(), path=floats(kind + 1), deep=node(fuel=floats(1)))
    spec = node(reward=floats(1), seen=floats(kind + 2), info=info)
    spec["action"] = floats() if kind == 2 else ms.DiscreteTensorSpec(9, shape)
    if kind == 1:
        spec["lidar"], spec["info", "ammo"], spec["arm"] = floats(2), floats(), node(grip=floats())
    return spec


def team(order=(0, 1, 0, 2, 1), lead=(), shape=(), dim=0, device=None):
    spec = ms.LazyStackedCompositeSpec(*(agent(kind, shape, device) for kind in order), dim=dim)
    data = spec.rand(lead)
    assert is_group(data)
    return data


def parent_of(stack, device=None):
    lead = stack.batch_size[: stack.stack_dim]
    return TensorDict(agents=stack, clock=torch.rand(lead), batch_size=lead, device=device)


def is_group(data):
    """Whether `data` is a group's stack, or has one under "agents"."""
    return type(data.get("agents") if type(data) is TensorDict else data) is GroupStack


def with_lists(stack):
    """The stack, with lists of pairs for all members."""
    lengths = torch.randint(3, stack.shape)
    stack["units"] = ms.Ragged(torch.rand(int(lengths.sum()), 2), lengths)
    return stack


def rebuilt(data, leaf=torch.clone, stack=lambda plain: plain):
    """`data` in new nodes of the plain classes, with each leaf and lazy stack passed on."""
    if isinstance(data, ms.Ragged):
        return data.with_values(leaf(data.values()))
    if isinstance(data, torch.Tensor):
        return leaf(data)
    if isinstance(data, LazyStackedTensorDict):
        members = [rebuilt(member, leaf) for member in data.tensordicts]
        name = data._td_dim_name
        return stack(LazyStackedTensorDict(*members, stack_dim=data.stack_dim, stack_dim_name=name))
    entries = {name: rebuilt(value, leaf, stack) for name, value in data.items()}
    return TensorDict._new_unsafe(entries, data.batch_size, data.device, data._maybe_names())


def contents(data):
    """All that a user can see of a value, as plain values."""
    if isinstance(data, torch.Tensor):
        return data.dtype, data.shape, (data.unbind() if data.is_nested else data).tolist()
    if isinstance(data, list | tuple):
        return [contents(item) for item in data]
    if is_non_tensor(data):
        return data.batch_size, data.tolist()
    if not isinstance(data, TensorDictBase):
        return data
    form = {"class": type(data).__name__, "size": data.batch_size}
    if isinstance(data, LazyStackedTensorDict):
        members = dict(enumerate(map(contents, data.tensordicts)))
        return form | {"dim": data.stack_dim, "name": data._td_dim_name} | members
    form |= {"device": data.device, "names": data.names, "locked": data.is_locked}
    return form | {(n,): contents(v) for n, v in data.items()}


def differences(ours, plain, ignored, at=()):
    """Where two `contents` differ, since pytest's own account of that is slow and long."""
    if type(ours) is type(plain) is list and len(ours) == len(plain):
        ours, plain = dict(enumerate(ours)), dict(enumerate(plain))
    if type(ours) is type(plain) is dict:
        keys = [key for key in ours | plain if ours.get(key) != plain.get(key)]
        keys = [key for key in keys if key not in ignored]
        return [
            d
            for key in keys
            for d in differences(ours.get(key), plain.get(key), ignored, (*at, key))
        ]
    return [] if ours == plain else [f"{at}: ours {ours!s:.150}, plain {plain!s:.150}"]


def assert_same(ours, plain, ignored=()):
    if found := differences(contents(ours), contents(plain), ignored):
        raise AssertionError("\n".join(found[:3]))


def outcome(call, *args):
    """The result, or the class of the error."""
    try:
        return call(*args)
    except Exception as error:
        return type(error)
