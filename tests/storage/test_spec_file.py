import json
import math
import re
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import marlspec as ms
from marlspec import BoundedTensorSpec as Box
from marlspec import CompositeSpec, LazyStackedCompositeSpec, SpecError, from_json
from marlspec import DiscreteTensorSpec as Index
from marlspec.storage import limits, read_spec
from tests import strategies
from tests.storage.equality import outline

INDEX = {"type": "discrete", "n": 2, "shape": [], "dtype": "int64", "device": "cpu"}
BOX = {"type": "bounded", "low": 0, "high": 1, "shape": [2], "dtype": "float32", "device": "cpu"}


def document(tree, **fields):
    return json.dumps({"format": "marlspec.spec", "version": 1, "spec": tree} | fields)


def composite(shape=(), device=None, **entries):
    return {"type": "composite", "shape": shape, "device": device, "entries": entries}


def stack(members, *kinds, dim=0):
    return {"type": "stack", "dim": dim, "members": members, "kinds": kinds}


def assert_round_trip(spec):
    text = spec.to_json()
    loaded = from_json(text)
    assert loaded == spec
    assert outline(loaded) == outline(spec)
    assert loaded.to_json() == text
    # A tool that refuses NaN and Infinity, and reads each number as a float64, changes nothing.
    strict = json.loads(text, parse_constant=pytest.fail, parse_int=lambda s: int(float(s)))
    assert from_json(json.dumps(strict)) == spec


@settings(max_examples=200)
@given(strategies.specs())
def test_every_spec_round_trips(spec):
    assert_round_trip(spec)


@given(strategies.teams())
def test_placeholders_round_trip(team):
    assert_round_trip(ms.consolidate_spec(team))


@pytest.mark.parametrize(
    "spec",
    [
        Box([-math.inf, 0.1], [0.3, math.inf], dtype=torch.bfloat16),
        Box(5e-324, 0.1, dtype=torch.float64),
        Box(-(2**63) + 1, 2**63 - 2, dtype=torch.int64),
        Box(2**63 + 1, 2**64 - 2, dtype=torch.uint64),
        Index(2**63),
        Index(3, device="meta"),
        CompositeSpec(a=Index(3), device="meta"),
        ms.OneHotDiscreteTensorSpec(0, (2, 0)),
        ms.MultiOneHotDiscreteTensorSpec([], (0,)),
        ms.MultiDiscreteTensorSpec(torch.ones(0, 2)),
        ms.MultiDiscreteTensorSpec(3),
        CompositeSpec({key: Index(2) for key in ["z", "type", "../x", "", '"\n', "é\udc80", "a"]}),
        CompositeSpec(type={"type": Index(2)}),
        LazyStackedCompositeSpec(
            CompositeSpec(a=Index(2), b=Index(2)),
            CompositeSpec(c=Index(2)),
            CompositeSpec(b=Index(2), a=Index(2)),
        ),
    ],
)
def test_hard_cases_round_trip(spec):
    assert_round_trip(spec)


def test_defaults_of_the_reading_process_change_nothing():
    spec = Box(0, 1, 2)
    with torch.device("meta"):
        assert from_json(spec.to_json()) == spec


def test_100_000_agents_are_stored_and_built_once_per_kind(monkeypatch):
    scout, tank = CompositeSpec(a=Index(2)), CompositeSpec(a=Box(0, 1))
    team = LazyStackedCompositeSpec(*[scout] * 99_000, *[tank] * 1000)
    text = team.to_json()
    assert len(text) < 1000
    signature, compared = CompositeSpec._signature, []
    monkeypatch.setattr(CompositeSpec, "_signature", lambda s: compared.append(s) or signature(s))
    loaded = from_json(text)
    assert len(compared) < 10
    assert loaded == team


def test_loaded_members_are_separate():
    team = from_json(document(stack([[0, 2], 0], composite(inner=composite(a=INDEX)))))
    team[0]["inner", "b"] = Index(3)
    assert team.kinds == ((0,), (1, 2))


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n") + "\r\n\r\n",
        lambda text: json.dumps(json.loads(text), indent="\t", ensure_ascii=False).encode(),
        lambda text: json.dumps(json.loads(text), separators=",:", sort_keys=True),
    ],
)
def test_other_spellings_read_like_the_clean_one(respell):
    spec = CompositeSpec({"größe": Box(0, math.inf), "a": Index(2)})
    assert from_json(respell(spec.to_json())) == spec


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1, column 1: not valid JSON: the text ends too soon"),
        ('{\n"a" 1}', "line 2, column 5: not valid JSON: Expecting ':'"),
        (b'{"\xff": 1}', "byte 2: not valid utf-8 text"),
        ("1" * 5000, "an integer with thousands of digits"),
        (None, "expected JSON text, found NoneType"),
        ("[]", "top level: expected an object, found a list of length 0"),
        ('{"name": "x"}', 'expected the format "marlspec.spec", found none'),
        (document({}, version=2, more=1), "version: format version 2 is newer than 1"),
        (document(INDEX, version=True), "version: expected an integer from 1"),
        (document(INDEX).replace('"n": 2', '"n": 2, "n": 3'), 'spec: the field "n" is there twice'),
        (document({"type": "discrete"}), 'spec: the field "shape" is missing'),
        (document(INDEX | {"N": 3}), 'spec: unknown field "N"'),
        (document(INDEX | {"type": "os.system"}), "spec.type: expected one of composite"),
        (document(INDEX | {"dtype": "load"}), "spec.dtype: expected one of bool"),
        (document(INDEX | {"n": 2.5}), "spec.n: expected an integer, found 2.5"),
        (document(INDEX | {"shape": [1, -2]}), "spec.shape[1]: expected an integer from -1"),
        (document(INDEX | {"device": "cuda:99"}), "spec.device: expected a device that this"),
        (document(BOX | {"low": [0, math.nan]}), "spec.low[1]: expected a finite number"),
        (document(BOX | {"high": math.inf}), 'or "-inf", found Infinity'),
        (document(BOX | {"low": 2}), "spec: expected low <= high"),
        (document(BOX | {"low": -1, "dtype": "uint64"}), "spec.low: found a number that uint64"),
        (document(BOX | {"low": {"shape": [2, 2], "values": [0]}}), "expected 4 values"),
        (document(composite([3], a=BOX)), "spec.entries.a: expected a shape that starts with (3,)"),
        (document(composite(device="meta", a=BOX)), "spec.entries.a: expected device meta"),
        (document(stack([0])), "spec.kinds: expected at least one kind"),
        (document(stack([0, 1], INDEX)), "spec.members[1]: expected an integer from 0 to 0"),
        (document(stack([0], INDEX, INDEX)), "spec.kinds[1]: no member is of this kind"),
        (document(stack([0], INDEX, dim=1)), "spec.dim: expected an integer from 0 to 0"),
        (document(stack([0, 1], INDEX, composite())), "spec.kinds[1]: expected only leaves"),
        (document(stack([0, 1], INDEX, BOX)), "spec: member 1: expected class"),
        (
            document(stack([0], composite(**{"a.b": INDEX | {"n": 0}}))),
            'spec.kinds[0].entries["a.b"]: expected n of at least 1, found 0',
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_errors_give_the_place_and_the_cause(text, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        from_json(text)


def test_read_spec_names_the_file(tmp_path):
    file = tmp_path / "[bold]team.json"
    with pytest.raises(FileNotFoundError, match="team.json"):
        read_spec(file)
    file.write_text(Index(2).to_json(), encoding="utf-8-sig")
    assert read_spec(file) == Index(2)
    file.write_text(Index(2).to_json()[:-1])
    with pytest.raises(SpecError, match=re.escape(f"{file}: line 5, column 1")):
        read_spec(file)
    with file.open("wb") as huge:
        huge.truncate(2**33)
    with pytest.raises(SpecError, match="team.json: .* past the limit of 64 MiB"):
        read_spec(file)


def nested(depth):
    return composite(a=nested(depth - 1)) if depth else INDEX


CROSSED = BOX | {
    "low": {"shape": [20_000, 1], "values": [0, -1] * 10_000},
    "high": [1, 2] * 10_000,
    "shape": [20_000, 20_000],
}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (document(stack([[0, 10**15]], composite())), "members in all"),
        (document(stack([[0, 1000]], stack([[0, 1000]], composite()))), "1,001,000 members"),
        (
            document(composite(**dict.fromkeys("ab", stack([[0, 600_000]], composite())))),
            "1,200,000 members",
        ),
        (
            document(stack([[0, 10**6]], composite(**dict.fromkeys("abcdef", INDEX)))),
            "6,000,000 entries",
        ),
        (document(CROSSED), "400,000,000 bounds"),
        (document(nested(65)), "limit of 64 levels"),
        ("[" * 10**6, "limit of 64 levels"),
        (document(INDEX | {"shape": [1] * 65}), "at most 64 sizes"),
    ],
    ids=lambda value: value[:20],
)
def test_past_a_limit_nothing_is_built(text, message):
    tracemalloc.start()
    try:
        with pytest.raises(SpecError, match=message):
            from_json(text)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_what_could_not_be_read_is_not_written(monkeypatch):
    deepest = from_json(document(nested(limits.DEPTH)))
    assert_round_trip(deepest)
    with pytest.raises(SpecError, match="limit of 64 levels"):
        CompositeSpec(a=deepest).to_json()
    row = ms.LazyStackedTensorSpec(*[Index(2)] * 1000)
    with pytest.raises(SpecError, match="1,001,000 members"):
        ms.LazyStackedTensorSpec(*[row] * 1000).to_json()
    monkeypatch.setattr(limits, "SPEC_BYTES", 50)
    with pytest.raises(SpecError, match="past the limit"):
        Index(2).to_json()


def test_a_leaf_class_of_ones_own_is_refused():
    class Card(Index):
        pass

    with pytest.raises(SpecError, match="key 'hand': .* found Card"):
        CompositeSpec(hand=Card(52)).to_json()


@pytest.mark.parametrize(
    "leaf",
    [
        BOX | {"low": [0, -1], "shape": [10**17, 2]},
        INDEX | {"type": "one_hot", "n": 10**15, "shape": [10**15]},
        INDEX | {"type": "binary", "n": 10**15, "shape": [10**15]},
        INDEX | {"n": 10**15, "shape": [10**15]},
    ],
)
def test_a_declared_shape_allocates_nothing(leaf):
    spec = from_json(document(stack([[0, 2]], composite(a=leaf))))
    assert list(spec[1]["a"].shape) == leaf["shape"]
    assert_round_trip(spec)


WORDS = ["stack", "composite", "bounded", "binary", "multi_discrete", "non_tensor", "inf", "-inf"]
WORDS += ["bool", "uint64", "float16", "meta", "cuda", "shape", "values", "type", str(2**64)]
numbers = st.integers(-2, 3) | st.sampled_from([10**7, 2**53, 2**63 - 1, 2**63, 10**400])
words = st.sampled_from(WORDS) | st.text(max_size=3)
values = st.recursive(
    numbers | words | st.floats() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


def assert_spec_or_spec_error(text):
    try:
        spec = from_json(text)
    except SpecError as error:
        assert "\n" not in str(error)
    else:
        assert from_json(spec.to_json()) == spec


def slots(tree):
    if isinstance(tree, dict | list):
        for step in list(tree) if isinstance(tree, dict) else range(len(tree)):
            yield tree, step
            yield from slots(tree[step])


@given(st.text() | st.binary() | values.map(json.dumps) | values.map(document))
def test_fuzz_with_any_text(text):
    assert_spec_or_spec_error(text)


@settings(max_examples=200)
@given(strategies.specs(), st.data())
def test_fuzz_with_edited_files(spec, data):
    tree = json.loads(spec.to_json())
    for _ in range(3):
        places = list(slots(tree["spec"]))
        parent, step = data.draw(st.sampled_from(places))
        others = st.sampled_from([json.dumps(p[s]) for p, s in places]).map(json.loads)
        old, parent[step] = parent[step], data.draw(numbers | values | others)
        assert_spec_or_spec_error(json.dumps(tree))
        if data.draw(st.booleans()):
            parent[step] = old
    text = spec.to_json()
    with pytest.raises(SpecError, match="not valid JSON"):
        from_json(text[: data.draw(st.integers(0, len(text) - 1))])
