"""The files in `samples/v1` were written by format version 1, and must load for ever.

Never write them again: a new format version gets a new folder beside them.
"""

import json
import math
from pathlib import Path

import torch
from tensordict import NonTensorData, TensorDict, lazy_stack

import marlspec as ms
from marlspec.storage import read_spec
from tests.storage.equality import anatomy, outline

V1 = Path(__file__).parent / "samples" / "v1"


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


def test_the_version_1_spec_file_loads():
    spec = read_spec(V1 / "spec.json")
    assert spec == sample_spec()
    assert outline(spec) == outline(sample_spec())


def test_version_1_is_still_what_is_written():
    assert json.loads(sample_spec().to_json()) == json.loads((V1 / "spec.json").read_bytes())


def test_the_version_1_save_loads():
    data, spec = ms.load(V1 / "save")
    assert anatomy(data) == anatomy(sample_data())
    assert spec == sample_spec()
