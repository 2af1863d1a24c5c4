"""The files in `samples/v1` and `v2` were written by those format versions, and must load for ever.

Never write them again: a new format version gets a new folder beside them.
"""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensordict import NonTensorData, TensorDict, lazy_stack

import marlspec as ms
from marlspec.storage import read_spec
from tests.storage.equality import anatomy, outline

V1, V2 = (Path(__file__).parent / "samples" / name for name in ("v1", "v2"))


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
    assert data[0]["agents"].kinds.members == ((0, 2, 3), (1,))
    assert anatomy(data) == anatomy([sample_team(), *sample_data()])
    assert spec is None


def test_version_2_is_still_what_is_saved(tmp_path):
    ms.save(tmp_path, [sample_team(), *sample_data()])
    new, old = (load_file(folder / "marlspec.safetensors") for folder in (tmp_path, V2 / "save"))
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
    assert spec == sample_spec()
