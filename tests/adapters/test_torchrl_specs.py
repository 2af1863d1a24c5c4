import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from torchrl import data as rl

import marlspec as ms
from tests import strategies

C = ms.CompositeSpec
LEAVES = [
    (ms.UnboundedContinuousTensorSpec((2, 3)), rl.Unbounded((2, 3))),
    (ms.UnboundedDiscreteTensorSpec(2, dtype=torch.int32), rl.Unbounded(2, dtype=torch.int32)),
    (ms.BoundedTensorSpec([0, 1], 2, (3, 2)), rl.Bounded(torch.tensor([[0, 1]] * 3), 2, (3, 2))),
    (ms.BoundedTensorSpec(0, 1, (-1, 2)), rl.Bounded(0, 1, (-1, 2))),
    (ms.DiscreteTensorSpec(3, (2,)), rl.Categorical(3, (2,))),
    (ms.OneHotDiscreteTensorSpec(3, (2, 3)), rl.OneHot(3, (2, 3))),
    (ms.MultiDiscreteTensorSpec([2, 3], (4, 2)), rl.MultiCategorical([2, 3], (4, 2))),
    (ms.MultiDiscreteTensorSpec([[2, 3], [4, 5]]), rl.MultiCategorical([[2, 3], [4, 5]])),
    (ms.MultiOneHotDiscreteTensorSpec([2, 3]), rl.MultiOneHot([2, 3])),
    (ms.BinaryDiscreteTensorSpec(3, (2, 3)), rl.Binary(3, (2, 3))),
    (ms.NonTensorSpec((2,)), rl.NonTensor((2,))),
]


@pytest.mark.parametrize(("ours", "theirs"), LEAVES, ids=lambda spec: type(spec).__name__)
def test_leaves(ours, theirs):
    exported = ms.to_torchrl(ours)
    assert type(exported) is type(theirs)
    assert exported == theirs
    assert ms.from_torchrl(theirs) == ours
    assert ours.is_in(exported.rand())
    assert exported.is_in(ours.rand())


@given(strategies.specs())
def test_there_and_back(spec):
    try:
        theirs = ms.to_torchrl(spec)
    except ms.SpecError as error:
        assert "TorchRL" in str(error)
        return
    back = ms.from_torchrl(theirs)
    # TorchRL has no class for a few of ours, which come back as another with the same values.
    assert back == spec or re.search(r"Unbounded|Multi|n=0", repr(spec)), ms.diff(back, spec)
    assert back.is_in(spec.rand())
    assert ms.from_torchrl(ms.to_torchrl(back)) == back


def test_stacks_stay_lazy_with_their_exclusive_keys():
    first = C(x=ms.BoundedTensorSpec(0, 1, 2), nested={"y": ms.DiscreteTensorSpec(2)})
    ours = torch.stack([first, C(x=ms.BoundedTensorSpec(0, 2, 3))]).expand(4, 2)
    theirs = ms.to_torchrl(ours)
    assert isinstance(theirs, rl.StackedComposite)
    assert (theirs.shape, theirs.stack_dim) == ((4, 2), 1)
    assert ours.is_in(theirs.rand())
    assert ms.from_torchrl(theirs) == ours
    assert isinstance(ms.to_torchrl(ours["x"]), rl.Stacked)


def test_a_single_choice_keeps_its_dim():
    assert ms.to_torchrl(ms.MultiDiscreteTensorSpec([3])).rand((2,)).shape == (2, 1)


def test_refusals():
    index = ms.DiscreteTensorSpec(2)
    for other in ms.BoundedTensorSpec(0, 1, 2), C(y=index), index.to(torch.int32):
        with pytest.raises(ms.SpecError, match=r"key 'x'.*member 0.*member 1.*groups=\"kind\""):
            ms.to_torchrl(torch.stack([C(x=index), C(x=other)]))
    with pytest.raises(ms.SpecError, match="key 'shape': TorchRL reserves"):
        ms.to_torchrl(C({"shape": index}))
    with pytest.raises(ms.SpecError, match=r"key 'x'.*Choice"):
        ms.from_torchrl(rl.Composite(x=rl.Choice([rl.Unbounded(1), rl.Unbounded(1)])))
    with pytest.raises(ms.SpecError, match="cardinality"):
        ms.from_torchrl(rl.Categorical(-1))
    with pytest.raises(TypeError, match="expected a TorchRL spec"):
        ms.from_torchrl(index)
    with pytest.raises(TypeError, match="expected a marlspec env or spec"):
        ms.to_torchrl(rl.Categorical(2))


def test_without_torchrl_a_call_names_the_extra():
    script = """
import sys
sys.modules["torchrl"] = None
from marlspec import from_torchrl, to_torchrl
for function in from_torchrl, to_torchrl:
    try:
        function(None)
    except ImportError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert len(lines) == 2
    assert all('pip install ".[torchrl]"' in line for line in lines)
