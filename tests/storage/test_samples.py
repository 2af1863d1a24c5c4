"""The files in `samples` were written by their format versions, and must load for ever.

Never write them again: a new format version gets a new folder beside them.
"""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensordict import NonTensorData, TensorDict, lazy_stack

import marlspec as ms
from marlspec.storage import read_spec
from tests.data.teams import is_group
from tests.storage.equality import anatomy, contents, outline
from tests.storage.test_saves import FILE, rewrite

V1, V2, V3 = (Path(__file__).parent / "samples" / name for name in ("v1", "v2", "v3"))


def sample_spec():
    scout = ms.CompositeSpec(
        observation=ms.BoundedTensorSpec([-math.inf, 0], [0.1, math.inf]),
        action=ms.DiscreteTensorSpec(5),
        contacts=ms.UnboundedContinuousTensorSpec((-1, 2), dtype=torch.bfloat16),
        radio=ms.OneHotDiscreteTensorSpec(0, (0,)),
    )
    tank = ms.CompositeSpec(
        action=ms.MultiDiscreteTensorSpec([[2, 3], [4, 5]]),
        radio=ms.OneHotDiscreteTensorSpec(3),
        gear={
            "a.b": ms.MultiOneHotDiscreteTensorSpec([2, 3]),
            "../x": ms.BinaryDiscreteTensorSpec(2),
            "größe": ms.BoundedTensorSpec(2**63 + 1, 2**64 - 1, dtype=torch.uint64),
            "": ms.NonTensorSpec(()),
        },
    )
    rows = [torch.stack([ms.UnboundedDiscreteTensorSpec(n) for n in (1, m)]) for m in (2, 3)]
    agents = ms.LazyStackedCompositeSpec(scout, scout.clone(), tank, scout.clone())
    return ms.CompositeSpec(
        agents=agents, grid=ms.CompositeSpec(rows=torch.stack(rows), device="cpu")
    )


def sample_data():
    def step(t):
        scout = TensorDict(contacts=torch.full((t, 2), 0.5, dtype=torch.bfloat16), action=t)
        tank = TensorDict(
            {
                "shape": torch.tensor([2**64 - 1 - t], dtype=torch.uint64),
                "../x": torch.tensor([0.25, -math.inf]) * (t + 1),
                "a.b": torch.tensor(1 + 2j, dtype=torch.complex128),
                "": NonTensorData({"role": "tänk", "seen": [t, None, 0.1]}),
            }
        )
        return TensorDict(agents=lazy_stack([scout, tank]), done=torch.tensor([t == 1]))

    lazy = lazy_stack([step(0), step(1)])
    lazy.names = ["time"]
    dense = torch.stack([TensorDict(x=t, say=f"t{t}", device="cpu") for t in range(2)])
    dense.names = ["time"]
    return [lazy, dense]


def sample_team():
    def agent(i):
        if i == 1:
            return TensorDict(gear={"ammo": torch.tensor([7, 8]), "": {}}, batch_size=[2])
        seen = torch.arange(6.0).view(2, 3) + 10 * i
        return TensorDict(seen=seen, none=seen[:, :0], alive=seen[:, 0] > 21, batch_size=[2])

    agents = lazy_stack([agent(i) for i in range(4)], 1, stack_dim_name="agent")
    return TensorDict(agents=agents, clock=torch.tensor([0.5, 1.5]), batch_size=[2], names=["time"])


@pytest.mark.parametrize("mmap", [False, True])
def test_the_version_2_save_loads(mmap):
    data, spec = ms.load(V2 / "save", mmap=mmap)
    assert data[0]["agents"].group.kinds.members == ((0, 2, 3), (1,))
    assert anatomy(data) == anatomy([sample_team(), *sample_data()])
    assert spec is None


def sample_steps():
    def agent(t, i):
        units = torch.arange(2.0 * ((t + i) % 3)).view(-1, 2) + 10 * t + 100 * i
        own = TensorDict(units=units, reward=torch.tensor([t + i / 2]))
        return own.set("grid", torch.full((t, 2, 3 - t), t, dtype=torch.int8)) if i == 1 else own

    teams = [lazy_stack([agent(t, i) for i in range(3)]) for t in range(3)]
    steps = [TensorDict(agents=team, say=f"t{t}") for t, team in enumerate(teams)]
    return lazy_stack(steps, stack_dim_name="time")


@pytest.mark.parametrize("mmap", [False, True])
def test_the_version_2_save_with_dynamic_dims_loads_and_can_be_saved_again(tmp_path, mmap):
    data = ms.load(V2 / "dynamic", mmap=mmap)[0]
    assert anatomy(data) == anatomy(sample_steps())
    assert all(map(is_group, data.tensordicts))
    ms.save(tmp_path, data)
    assert anatomy(ms.load(tmp_path)[0]) == anatomy(ms.load(V3 / "save")[0][1])


def test_a_mapped_version_2_group_stays_in_the_file(tmp_path):
    shutil.copy(V2 / "save" / FILE, tmp_path)
    agents = ms.load(tmp_path, mmap=True)[0][0]["agents"]
    start = (tmp_path / FILE).read_bytes().index(torch.tensor([20.0, 21]).numpy().tobytes())
    with (tmp_path / FILE).open("r+b") as file:
        file.seek(start)
        file.write(torch.tensor([-1.0]).numpy().tobytes())
    assert agents[0, 2]["seen"].tolist() == [-1, 21, 22]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"members":4', f'"members":{10**9}', "members: the file has too few int32 elements"),
        ('"members":4', '"members":0', "members: expected an integer from 1"),
        ('"members":4', '"members":1', "members: expected members of each of the 2 kinds"),
        ("[2,3]", "[2,300]", "kinds[0].entries.seen: the file has too few float32 elements"),
        ('"dim":1', '"dim":2', "dim: expected an integer from 0 to 1"),
        ('"name":"agent"', '"name":3', "name: expected a name or null"),
        ('"kinds":[{"type":"tensordict"', '"kinds":[{"type":"list"', "kinds[0].type: expected"),
        ('"seen":{"type":"tensor"', '"seen":{"type":"group"', "kinds[0].entries.seen.type: exp"),
        ("[2,3]", "[3,2]", "kinds[0]: batch dimension mismatch"),
        ('null,"entries":{"seen"', '"cpu","entries":{"seen"', "kinds: expected kinds of one batch"),
    ],
)
def test_errors_in_a_version_2_group_give_the_place_and_the_cause(tmp_path, old, new, message):
    shutil.copy(V2 / "save" / FILE, tmp_path)
    rewrite(tmp_path, old, new)
    with pytest.raises(ms.SpecError, match=re.escape(f"entries.agents.{message}")):
        ms.load(tmp_path)


@pytest.mark.parametrize("mmap", [False, True])
def test_the_version_3_save_loads(mmap):
    (team, steps), spec = ms.load(V3 / "save", mmap=mmap)
    assert is_group(team) and anatomy(team) == anatomy(sample_team())
    assert steps["agents", "units"].lengths().tolist() == [[0, 1, 2], [1, 2, 0], [2, 0, 1]]
    assert list(map(contents, steps.unbind(0))) == contents(sample_steps())
    assert steps.names == ["time"] and spec is None


def test_version_3_is_still_what_is_saved(tmp_path):
    ms.save(tmp_path, [sample_team(), sample_steps()])
    new, old = (load_file(folder / FILE) for folder in (tmp_path, V3 / "save"))
    assert {n: anatomy(x) for n, x in new.items()} == {n: anatomy(x) for n, x in old.items()}


def test_the_version_1_spec_file_loads():
    spec = read_spec(V1 / "spec.json")
    assert spec == sample_spec()
    assert outline(spec) == outline(sample_spec())


def test_a_spec_is_still_written_as_version_1():
    assert json.loads(sample_spec().to_json()) == json.loads((V1 / "spec.json").read_bytes())


@pytest.mark.parametrize("mmap", [False, True])
def test_the_version_1_save_loads(mmap):
    data, spec = ms.load(V1 / "save", mmap=mmap)
    assert anatomy(data) == anatomy(sample_data())
    assert is_group(data[0][0]) != mmap
    assert spec == sample_spec()
