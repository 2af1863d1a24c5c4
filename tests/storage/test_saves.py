import hashlib
import json
import math
import os
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, lazy_stack

import marlspec as ms
from marlspec import SpecError, load, save
from tests import strategies
from tests.storage.equality import anatomy, contents

FILE = "marlspec.safetensors"


def assert_round_trip(folder, data, spec=None):
    before = anatomy(data)
    save(folder, data, spec)
    loaded, loaded_spec = load(folder)
    assert anatomy(loaded) == before == anatomy(data)
    assert loaded_spec == spec
    mapped, mapped_spec = load(folder, mmap=True)
    assert (anatomy(mapped), mapped_spec) == (before, spec)
    return loaded


def small():
    return TensorDict(x=torch.arange(3.0))


def holding(value):
    return TensorDict(info=TensorDict(other=NonTensorData(value)))


@settings(max_examples=100)
@given(strategies.specs())
def test_samples_of_every_spec_round_trip(tmp_path_factory, spec):
    folder = tmp_path_factory.mktemp("save")
    assert spec.is_in(assert_round_trip(folder, spec.rand(), spec))
    assert_round_trip(folder, spec.rand((2,)))


def test_any_string_is_a_key_and_none_becomes_a_path(tmp_path):
    keys = ["shape", "device", "_type", "../x", "/x", "a.b", "", "__metadata__", "names", "é\0"]
    inner = {key: torch.tensor(i) for i, key in enumerate(keys)}
    assert_round_trip(tmp_path / "run", TensorDict(inner | {"a": {"b": 1.0}, "..": inner}))
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "run", tmp_path / "run" / FILE]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype",
    [
        *strategies.DTYPES,
        *(torch.complex32, torch.complex64, torch.complex128),
        *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    ],
    ids=str,
)
def test_every_dtype_keeps_its_bits(tmp_path, dtype):
    bits = torch.arange(160, 256, dtype=torch.uint8)
    x = bits % 3 == 0 if dtype is torch.bool else bits.view(dtype)
    assert_round_trip(tmp_path, TensorDict(scalar=x[1], empty=x[:0].view(2, 0), x=x.view(2, -1)))
    assert_round_trip(tmp_path, x[:0])
    assert_round_trip(tmp_path, lazy_stack([TensorDict(x=part, y=part[0]) for part in x.chunk(2)]))


def test_views_are_saved_as_their_values_and_load_apart(tmp_path):
    base = torch.arange(6.0).reshape(2, 3)
    data = TensorDict(
        a=base,
        same=base,
        turned=base.T,
        spread=base[0, 1].expand(4),
        row=torch.zeros(10**6, 2)[5],
        graph=torch.nn.Parameter(base) * 2,
        conjugate=torch.tensor([1 + 2j]).conj(),
        odd=torch.tensor([math.nan, -0.0, math.inf]),
    )
    loaded = assert_round_trip(tmp_path, data.lock_())
    assert (tmp_path / FILE).stat().st_size < 2000
    loaded["a"].zero_()
    assert torch.equal(loaded["same"], base)
    assert loaded["a"].untyped_storage().nbytes() == 24
    assert anatomy(load(tmp_path)[0]) == anatomy(data)


def step(t, batch=()):
    agents = [
        TensorDict(seen=torch.rand(*batch, t, 2), say=f"t{t}", batch_size=batch),
        TensorDict(seen=torch.rand(*batch, 3), own=torch.full(batch, t), batch_size=batch),
    ]
    return TensorDict(agents=lazy_stack(agents, len(batch)), batch_size=batch, device="cpu")


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("join", ["lazy", "dense"])
def test_rollouts_keep_their_layout_and_dim_names(tmp_path, batch, join):
    if join == "lazy":
        data = lazy_stack([step(t, batch) for t in range(3)], len(batch))
    else:
        data = torch.stack([step(1, batch) for _ in range(3)], len(batch))
    data.names = [*["env"] * len(batch), "step"]
    assert assert_round_trip(tmp_path, data).names[-1] == "step"


def test_names_of_nested_entries_stay_their_own(tmp_path):
    data = TensorDict(a=TensorDict(batch_size=[2, 3]), b=TensorDict(batch_size=[2]), batch_size=[2])
    data["a"].names = [None, "agent"]
    assert_round_trip(tmp_path, data)
    data["b"].names = ["time"]
    assert_round_trip(tmp_path, data)


@given(strategies.composites(batch=(2,)) | strategies.composite_stacks())
def test_samples_stacked_in_time_round_trip(tmp_path_factory, spec):
    folder, steps = tmp_path_factory.mktemp("save"), [spec.rand(), spec.rand()]
    assert_round_trip(folder, lazy_stack(steps, spec.ndim))
    save(folder, lazy_stack(steps, stack_dim_name="time"))
    assert list(map(contents, load(folder)[0].unbind(0))) == list(map(contents, steps))


@pytest.mark.parametrize("start", [1, 2])
def test_slices_of_non_tensor_stacks(tmp_path, start):
    def agents(t):
        return lazy_stack([lazy_stack([TensorDict(say=f"{t}{i}")]) for i in range(2)], 1)

    data = lazy_stack([agents(0), agents(1)], 2)[..., :1, start:]
    save(tmp_path, data)
    loaded, _ = load(tmp_path)
    assert loaded.batch_size == data.batch_size
    assert loaded.get("say").tolist() == data.get("say").tolist()


def test_data_that_would_not_load_is_not_saved(tmp_path):
    save(tmp_path, small())
    data = TensorDict(x=torch.zeros(2), batch_size=[2])
    data["x"].resize_(1)
    with pytest.raises(SpecError, match="can't build again: top level: batch dimension mismatch"):
        save(tmp_path, data)
    assert anatomy(load(tmp_path)[0]) == anatomy(small())


def test_episodes_of_different_lengths(tmp_path):
    episodes = [TensorDict(x=torch.rand(n), batch_size=[n], names=["time"]) for n in (2, 0, 3)]
    assert_round_trip(tmp_path, episodes)
    assert_round_trip(tmp_path, lazy_stack(episodes))


def test_a_stack_without_members_keeps_its_batch_size(tmp_path):
    save(tmp_path, LazyStackedTensorDict(stack_dim=0, batch_size=[3]))
    assert load(tmp_path)[0].batch_size == (0, 3)


@pytest.mark.parametrize(
    "value", [None, "é\n", True, 2**70, -0.0, 1.0, [], [1, 2], {"z": [{"type": None}], "a": 0.1}]
)
def test_json_values_come_back_exactly(tmp_path, value):
    assert_round_trip(tmp_path, holding(value))


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"at": [0, (1, 2)]}, "a value of type tuple at ['at'][1]"),
        ({"a": {1: 2}}, "the dict key 1 at ['a']"),
        ([math.nan], "the float nan at [0]"),
        (math.inf, "the float inf"),
        ({"x": np.float32("nan")}, "the float nan at ['x']"),
        ([np.str_("a")], "a value of type numpy.str_"),
        ([np.zeros(2)], "a value of type numpy.ndarray"),
        (OrderedDict(), "a value of type collections.OrderedDict"),
        (b"x", "a value of type bytes"),
        ([10**5000], "an integer of over"),
        (circular(), "a value nested deeper"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_objects_are_refused_and_the_earlier_save_stays(tmp_path, value, cause):
    save(tmp_path, small())
    message = f"member 1, key ('info', 'other'): can't save {cause}"
    with pytest.raises(SpecError, match=re.escape(message)):
        save(tmp_path, lazy_stack([holding(None), holding(value)]))
    assert anatomy(load(tmp_path)[0]) == anatomy(small())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDict(x=torch.eye(2).to_sparse()), "key 'x': can't save a sparse"),
        (TensorDict(x=torch.empty(2, device="meta")), "key 'x': .* meta tensor"),
        ({"x": torch.ones(2)}, "a dict: expected a tensordict"),
        (circular(), "nested deeper"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_data_is_refused_before_anything_is_written(tmp_path, data, message):
    with pytest.raises(SpecError, match=message):
        save(tmp_path / "runs" / "1", data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["notes.txt", FILE, ".hidden"])
def test_what_is_not_a_save_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match="isn't a marlspec save"):
            save(path, small())
        with pytest.raises(SpecError, match=re.escape(str(path))):
            load(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_replacing_keeps_other_files_links_and_permissions(tmp_path):
    run, link = tmp_path / "runs" / "1", tmp_path / "latest"
    save(str(run), torch.zeros(2), ms.DiscreteTensorSpec(2))
    (run / "notes.txt").write_text("mine")
    assert (run / FILE).stat().st_mode == (run / "notes.txt").stat().st_mode
    (run / FILE).chmod(0o640)
    link.symlink_to(run)
    assert_round_trip(link, small())
    assert link.is_symlink()
    assert sorted(run.iterdir()) == [run / FILE, run / "notes.txt"]
    assert (run / FILE).stat().st_mode & 0o777 == 0o640


def test_nothing_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")


def test_every_cut_and_every_changed_byte_is_detected(tmp_path):
    save(tmp_path, small(), ms.DiscreteTensorSpec(2))
    file = tmp_path / FILE
    whole = file.read_bytes()
    cut = [whole[:i] for i in range(len(whole))]
    changed = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*cut, *changed, whole + b"\n"]:
        file.write_bytes(damaged)
        with pytest.raises(SpecError, match=re.escape(f"{file}: ")):
            load(tmp_path)


def test_a_save_that_was_cut_anywhere_can_be_replaced(tmp_path):
    save(tmp_path, small(), ms.DiscreteTensorSpec(2))
    whole = (tmp_path / FILE).read_bytes()
    for length in [*range(80), 255, 256, 257, len(whole) // 2, len(whole) - 1]:
        (tmp_path / FILE).write_bytes(whole[:length])
        assert_round_trip(tmp_path, small())


def rewrite(folder, old, new, **pools):
    """Edits the layout, the spec and the header, and makes the checksums fit."""
    with safe_open(folder / FILE, "pt") as file:
        header = json.loads(file.metadata()["marlspec"].replace(old, new))
    parts = {name: part.clone() for name, part in load_file(folder / FILE).items()}
    for name in parts.keys() & {"layout.json", "spec.json"}:
        text = parts[name].numpy().tobytes().replace(old.encode(), new.encode())
        parts[name] = torch.tensor(list(text), dtype=torch.uint8)
        header["sha256"][name] = hashlib.sha256(b"uint8" + text).hexdigest()
    for name, pool in pools.items():
        header["sha256"][name] = hashlib.sha256(name.encode() + pool.numpy().tobytes()).hexdigest()
    save_file(parts | pools, folder / FILE, {"marlspec": json.dumps(header)})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 3', '"version": 4', "header: version: format version 4 is newer than 3"),
        ('"version": 1', '"version": 2', "spec.json: version: format version 2 is newer than 1"),
        ('"float32": "', '"float32": "0', "part 'float32' fails its checksum"),
        ("[3]", f"[{10**15}]", "layout.json: entries.x: the file has too few float32 elements"),
        ('"dtype":"float32"', '"dtype":"int8"', "entries.x: the file has no flat tensor of int8"),
        ('"names":[]', '"names":["time"]', "layout.json: names: expected a name or null for each"),
        ('[],"names":[]', '[4],"names":[null]', "layout.json: top level: batch dimension mismatch"),
        ('"n": 2', '"n": 0', "spec.json: spec: expected n of at least 1"),
    ],
)
def test_errors_give_the_place_and_the_cause(tmp_path, old, new, message):
    save(tmp_path, small(), ms.DiscreteTensorSpec(2))
    rewrite(tmp_path, old, new)
    with pytest.raises(SpecError, match=re.escape(message)):
        load(tmp_path)


def test_a_save_from_a_gpu_loads_on_the_cpu(tmp_path):
    spec = ms.CompositeSpec(x=ms.BoundedTensorSpec(0, 2, 3), device="cpu")
    save(tmp_path, small().to("cpu"), spec)
    rewrite(tmp_path, '"cpu"', '"cuda:7"')
    data, loaded_spec = load(tmp_path)
    assert (data.device, loaded_spec) == (torch.device("cpu"), spec)


def test_foreign_files_are_refused_and_never_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Payload(), tmp_path / FILE)
    with pytest.raises(SpecError, match="not a safetensors file"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
    save_file({"weight": torch.ones(2)}, tmp_path / FILE)
    with pytest.raises(SpecError, match='expected the format "marlspec.save", found none'):
        load(tmp_path)
    with pytest.raises(FileExistsError):
        save(tmp_path, small())


def test_numpy_numbers_come_back_as_equal_python_numbers(tmp_path):
    numbers = {"won": np.True_, "at": [np.int64(2**62), np.float32(0.1), np.float64(0.1)]}
    save(tmp_path, holding(numbers))
    loaded = load(tmp_path)[0]["info", "other"]
    assert loaded == {"won": True, "at": [2**62, float(np.float32(0.1)), 0.1]}
