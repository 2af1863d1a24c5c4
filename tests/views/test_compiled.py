"""Views of a dense group under `torch.compile(fullgraph=True)`, before any eager call."""

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import marlspec as ms
from tests.policies.distributions.test_compiled import Module


def group():
    agent = ms.CompositeSpec(
        observation={"x": ms.BoundedTensorSpec(-1, 1, 2), "seen": ms.OneHotDiscreteTensorSpec(3)},
        count=ms.BoundedTensorSpec(0, 9, 1, dtype=torch.int32),
        flag=ms.BinaryDiscreteTensorSpec(1, dtype=torch.bool),
        action=ms.MultiDiscreteTensorSpec([2, 3]),
        gear=ms.DiscreteTensorSpec(4),
    )
    return ms.LazyStackedCompositeSpec(agent, agent, agent), agent.expand(3)


def compiled(function, backend="eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def plain(value):
    return value if isinstance(value, torch.Tensor) else (value.to_dict(), value.batch_size[:])


@pytest.mark.parametrize("make", [ms.ByKind, ms.Padded, ms.Flat])
def test_a_view_and_its_inverse(make):
    stack, dense = group()
    view = make(stack)

    @compiled
    def there_and_back(data):
        seen = view(data)
        return seen, view.inverse(seen)

    data = dense.rand((4,)).refine_names("time", None)
    seen, back = there_and_back(data)
    assert_close(plain(seen), plain(view(data)))
    assert_close(plain(back), plain(data))
    assert back.names == view.inverse(view(data)).names


@pytest.mark.parametrize("make", [ms.ByKind, ms.Padded, ms.Flat])
def test_dense_data_of_two_kinds(make):
    members = [ms.CompositeSpec(gear=ms.DiscreteTensorSpec(n)) for n in (2, 3, 2, 2)]
    view, data = make(torch.stack(members)), members[0].expand(4).rand(5)
    assert_close(plain(compiled(lambda data: view(data))(data)), plain(view(data)))


def test_an_index_outside_its_spec_is_still_refused():
    _, dense = group()
    flat, data = ms.Flat(dense.select("action")), dense.zero()
    data["action"][0, 0] = 2
    with pytest.raises(RuntimeError, match="key 'action': expected"):
        compiled(lambda data: flat(data))(data)


@pytest.mark.filterwarnings("error")
def test_a_whole_policy_with_its_gradient():
    agent = ms.CompositeSpec(x=ms.BoundedTensorSpec(0, 1, 2), action=ms.DiscreteTensorSpec(3))
    team, network = agent.expand(4), torch.nn.Linear(2, 3)
    by_kind, flat = ms.ByKind(team), ms.Flat(team.select("x"))

    def policy(data):
        kind = by_kind(data)["kind_0"]
        head = ms.distribution(
            by_kind.specs["kind_0"]["action"], network(flat(kind)), kind["legal"]
        )
        chosen = {"action": head.mode, "log_prob": head.log_prob(head.mode)}
        return by_kind.inverse({"kind_0": chosen})

    data, results = team.rand(5).set("legal", torch.rand(5, 4, 3) < 0.5), []
    for function in compiled(policy, "aot_eager"), policy:
        result = function(data)
        results.append(
            (plain(result), torch.autograd.grad(result["log_prob"].sum(), network.weight))
        )
    assert_close(*results)


def test_named_kinds_of_a_dense_group_with_nested_keys_that_the_spec_lacks():
    _, dense = group()
    view, data = ms.ByKind(dense, members={"a": [0, 2], "b": [1]}), dense.rand((4,))
    data["stats", "value"] = torch.randn(4, 3)
    assert_close(plain(compiled(lambda data: view.inverse(view(data)))(data)), plain(data))


@pytest.mark.parametrize(
    ("make", "agents"),
    [
        (lambda stack, dense: ms.ByKind(stack), 11),
        (lambda stack, dense: ms.Padded(stack), 12),
        (lambda stack, dense: ms.Flat(stack), 13),
        (lambda stack, dense: ms.ByKind(dense, members={"a": [0, 2, 3], "b": [1, 4]}), 5),
    ],
)
def test_export_with_any_batch_size_and_eager_calls_after_it(make, agents):
    """Each team has its own size, so that no earlier test has worked out its plans."""
    small, large = (
        ms.CompositeSpec(x=ms.BoundedTensorSpec(0, n, 1, dtype=torch.int32), gear=gear)
        for n, gear in [(2, ms.DiscreteTensorSpec(2)), (7, ms.DiscreteTensorSpec(3))]
    )
    dense = small.expand(agents)
    view = make(torch.stack([small, large, *[small] * (agents - 2)]), dense)

    def there_and_back(entries):
        back = view.inverse(view(TensorDict(entries, entries["gear"].shape)))
        return {name: back[name] for name in entries}

    first, other = dense.rand(3).to_dict(), dense.rand(4).to_dict()
    sizes = [{name: {0: torch.export.Dim.DYNAMIC} for name in first}]
    program = torch.export.export(Module(there_and_back), (first,), dynamic_shapes=sizes)
    assert_close(program.module()(other), other)
    assert_close(there_and_back(other), other)


def test_named_kinds_of_a_dense_group_keep_a_subclass_of_tensor():
    view = ms.ByKind(group()[1], members={"a": [0, 2], "b": [1]})
    parts = {"a": torch.tensor([1.0, 3.0]), "b": torch.tensor([2.0])}
    back = view.inverse({name: {"bias": torch.nn.Parameter(x)} for name, x in parts.items()})
    assert back["bias"].tolist() == [1, 2, 3]
