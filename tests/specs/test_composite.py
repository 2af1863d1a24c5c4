import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import marlspec as ms
from marlspec import CompositeSpec as Composite
from marlspec import DiscreteTensorSpec as Discrete
from marlspec import UnboundedContinuousTensorSpec as Unbounded

LEAF = Unbounded((2, 3))


@pytest.fixture(params=["dense", "stack"])
def spec(request):
    """One mapping of shape (2,), in both forms that have the mapping API."""
    dense = Composite({"b": LEAF, ("n", "x"): LEAF, "n.y": LEAF}, shape=2, a={"z": Discrete(3, 2)})
    return dense if request.param == "dense" else ms.LazyStackedCompositeSpec(*dense.unbind(0))


def test_keys_values_and_items(spec):
    assert list(spec.keys()) == ["b", "n", "n.y", "a"]
    assert list(spec.keys(leaves_only=True)) == ["b", "n.y"]
    assert list(spec.keys(True)) == ["b", "n", ("n", "x"), "n.y", "a", ("a", "z")]
    assert spec.values(True, True) == [LEAF, LEAF, LEAF, Discrete(3, 2)]
    assert spec.items(True, True)[1] == (("n", "x"), LEAF)
    assert spec["n"].shape == (2,)
    assert len(spec) == 2


def test_a_composite_iterates_over_keys():
    assert list(Composite(b=LEAF, a=LEAF)) == ["b", "a"]


def test_lookup(spec):
    assert spec["n", "x"] == spec[(("n",), "x")] == spec["n"]["x"] == spec.get(("n", "x")) == LEAF
    assert ("n", "x") in spec
    assert not any(key in spec for key in ["x", ("b", "x"), ("n", "q"), 0, ()])
    assert (spec.get("q"), spec.get(("b", "q"), 7)) == (None, 7)
    with pytest.raises(KeyError, match="no key 'q'; the keys are: 'b', 'n', 'n.y', 'a'"):
        spec["q"]


def test_set_and_del(spec):
    spec["p", "q"] = LEAF
    assert spec.set("d", {"e": LEAF}) is spec
    spec["n"]["w"] = LEAF
    del spec["b"], spec["n", "x"], spec["a"]
    assert set(spec.rand()[1].keys(True, True)) == {("n", "w"), "n.y", ("p", "q"), ("d", "e")}
    with pytest.raises(KeyError, match="no key 'b'"):
        del spec["b"]


def test_select_exclude_and_empty_are_copies(spec):
    before = spec.clone()
    copies = spec.select(("n", "x"), "a"), spec.exclude("b", "n.y", "q"), spec.empty()
    assert list(copies[0].keys(True, True)) == [("n", "x"), ("a", "z")]
    assert copies[0] == copies[1]
    assert copies[2].is_empty() and copies[2].shape == (2,)
    for copy in (*copies, spec.clone(), spec.cpu(), spec.expand(2), spec.reshape(2)):
        copy["a", "new"] = LEAF
    assert spec == before
    assert spec.select("q", strict=False) == spec.empty()
    with pytest.raises(KeyError, match="no key 'q'"):
        spec.select("q")


def test_update_merges_and_keeps_no_tie_to_its_argument(spec):
    other = Composite(n={"w": LEAF}, new={"v": LEAF}, shape=2)
    spec.update(other).update({("n", "u"): LEAF, "b": Discrete(2, 2)})
    other["new", "late"] = LEAF
    assert list(spec["n"].keys()) == ["x", "w", "u"]
    assert list(spec["new"].keys()) == ["v"]
    assert spec["b"] == Discrete(2, 2)


def test_update_with_a_stack_makes_a_nested_composite_lazy():
    spec = Composite(agents=Composite(x=LEAF, shape=2))
    extra = torch.stack([Composite(h=Unbounded(4)), Composite(h=Unbounded(5))])
    spec.update({"agents": extra})
    assert spec["agents"][1] == Composite(x=Unbounded(3), h=Unbounded(5))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: s.set(("p", "q"), Unbounded(3)), ms.SpecError, r"\('p', 'q'\).*\(2,\).*\(3,\)"),
        (lambda s: s.set("p", {"q": LEAF, "r": Unbounded(3)}), ms.SpecError, r"\('p', 'r'\)"),
        (lambda s: s.set(("b", "q"), LEAF), ms.SpecError, "key 'b': expected a composite"),
        (lambda s: s.set("p", 3), TypeError, "key 'p': expected a spec.*found int"),
        (lambda s: s.set(3, LEAF), KeyError, "expected a string"),
        (lambda s: s.set(("p", 0), LEAF), KeyError, "expected a string"),
        (lambda s: s.update({"p": LEAF, "n": {"w": LEAF, "v": Unbounded(3)}}), ms.SpecError, "'v'"),
        (lambda s: s.update({"p": LEAF, "n": LEAF}), ms.SpecError, "can't replace a composite"),
        (lambda s: s.update(LEAF), TypeError, "expected a composite or a dict"),
    ],
)
def test_a_failed_change_changes_nothing(spec, change, error, message):
    before = spec.clone()
    with pytest.raises(error, match=message):
        change(spec)
    assert spec == before


def test_a_composite_cannot_hold_itself():
    spec = Composite(n={})
    for key, entry in ("x", spec), (("n", "x"), spec), ("x", {"y": spec}):
        with pytest.raises(ms.SpecError, match="hold itself"):
            spec[key] = entry
    assert spec == Composite(n={})


def test_locks(spec):
    spec.lock_()
    for change in [
        lambda: spec.set("p", LEAF),
        lambda: spec.update({"p": LEAF}),
        lambda: spec.__delitem__("b"),
    ]:
        with pytest.raises(RuntimeError, match="locked"):
            change()
    spec["n"]["w"] = LEAF
    spec.lock_(recurse=True)
    with pytest.raises(RuntimeError, match="locked"):
        spec["n"]["v"] = LEAF
    spec.clone()["n", "v"] = LEAF
    spec.unlock_(recurse=True)["n", "u"] = LEAF
    assert list(spec["n"].keys()) == ["x", "w", "u"]


def test_the_shape_can_be_set_to_what_leads_each_entry():
    spec = Composite(x=LEAF, n={"y": LEAF})
    spec.shape = (2,)
    assert spec.rand().batch_size == spec["n"].shape == (2,)
    with pytest.raises(ms.SpecError, match=r"key 'x'.*starts with \(2, 4\), found \(2, 3\)"):
        spec.shape = (2, 4)
    assert spec.shape == (2,)


def test_a_device_reaches_the_entries():
    spec = Composite(n={"x": LEAF}, device="meta")
    spec["y"] = LEAF
    assert spec["n", "x"].device == spec["y"].device == spec.zero().device == torch.device("meta")


def test_checks_name_the_full_key(spec):
    x = spec.zero()
    x["extra"] = torch.zeros(2)
    assert spec.is_in(x)
    assert not spec.is_in(None)
    x["a", "z"] = torch.tensor([0, 3])
    spec.type_check(x)
    del x["n", "x"]
    assert {v.key for v in spec.violations(x)} == {("n", "x"), ("a", "z")}
    spec.type_check(x, "b")
    with pytest.raises(ms.SpecError, match=r"key \('n', 'x'\): expected an entry"):
        spec.type_check(x, "n")
    with pytest.raises(ms.SpecError, match=r"key \('n', 'x'\): expected an entry"):
        spec.project(x)
    with pytest.raises(ms.SpecError, match=r"key \('a', 'z'\): expected dtype int64"):
        spec.type_check(torch.zeros(2), ("a", "z"))


def test_an_empty_composite_checks_the_batch_size():
    assert Composite(shape=2).is_in(TensorDict(batch_size=(5, 2)))
    assert not Composite(shape=2).is_in(TensorDict(batch_size=(3,)))


def test_project_keeps_extra_keys_and_dim_names(spec):
    x = spec.rand(4)
    x.names = ["time", None]
    x["extra"] = torch.ones(4, 2)
    result = spec.project(x)
    assert result.names[0] == "time"
    assert result["extra"].all()


def test_encode_and_its_errors():
    spec = Composite(n={"x": Unbounded(3)}, y=Discrete(2))
    x = spec.encode({"n": {"x": np.zeros((5, 3))}, "y": [0] * 5})
    assert x.batch_size == x["n"].batch_size == (5,)
    with pytest.raises(
        ms.SpecError, match=r"key \('n', 'x'\): expected shape \(3,\), found \(4,\)"
    ):
        spec.encode({"n": {"x": np.zeros(4)}, "y": 0})
    with pytest.raises(ms.SpecError, match=r"expected shape \(5,\), found \(6,\)"):
        spec.encode({"n": {"x": np.zeros((5, 3))}, "y": [0] * 6})
    with pytest.raises(KeyError, match="'q': unknown; the keys are: 'n', 'y'"):
        spec.encode({"q": 0})


def test_a_dynamic_batch_dim():
    spec = Composite(x=Unbounded((-1, 2)), shape=(-1,))
    x = spec.encode({"x": np.zeros((7, 2))})
    assert (spec.zero().batch_size, x.batch_size, spec.project(x).batch_size) == ((1,), (7,), (7,))
    assert spec.is_dynamic and spec.is_in(x)


def test_dynamic_data_may_be_lazy_in_time():
    spec = Composite(x=ms.BoundedTensorSpec(0, 1, (-1,)))
    steps = lazy_stack([TensorDict(x=torch.full((n,), n - 1.0)) for n in (1, 2, 3)])
    assert len(spec.violations(steps)) == 1
    assert spec.project(steps)[2]["x"].tolist() == [1, 1, 1]
    assert [len(step["x"]) for step in spec.to_numpy(steps)] == [1, 2, 3]


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_composite_may_hold_a_ragged_leaf(shape):
    spec = Composite(x=torch.stack([Unbounded(2), Unbounded(3)]), shape=shape)
    for x in spec.rand(), spec.project(spec.rand(4)), spec.encode(spec.to_numpy(spec.zero())):
        assert spec.violations(x) == []
    assert not spec.is_in(TensorDict(x=torch.zeros(2, 3), batch_size=shape))


def test_pop_and_its_kin(spec):
    before = spec.clone()
    assert spec.pop(("n", "x")) == before["n", "x"]
    assert spec.pop("absent", None) is None
    assert spec.popitem() == ("a", before["a"])
    assert spec.setdefault("b", Discrete(5, 2)) == LEAF
    assert spec.setdefault("c", Discrete(5, 2)) == Discrete(5, 2)
    assert list(spec.keys(True)) == ["b", "n", "n.y", "c"]
    with pytest.raises(KeyError, match="no key 'a'"):
        spec.pop("a")
    for change in lambda: spec.pop("b"), spec.popitem, spec.clear:
        spec.lock_()
        with pytest.raises(RuntimeError, match="locked"):
            change()
    spec.unlock_().clear()
    assert spec.is_empty()
    with pytest.raises(KeyError, match="found none"):
        spec.popitem()


def test_an_exclusive_key_is_neither_popped_nor_overwritten_but_cleared():
    team = torch.stack([Composite(lidar=LEAF), Composite()])
    for call in team.pop, team.setdefault:
        with pytest.raises(KeyError, match="exclusive to members 0"):
            call("lidar", LEAF)
    assert team[0]["lidar"] == LEAF
    team.clear()
    assert team.is_empty()


def test_reversed_gives_a_composites_keys():
    assert list(reversed(Composite(a=LEAF, b=LEAF))) == ["b", "a"]
