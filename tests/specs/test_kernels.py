"""Work is done once per kind: counted in torch operations, not in time."""

import warnings
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.teams import our_team
from marlspec.specs.audit import Audit

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]
# Handing each agent its scalar takes one of these, which launches no kernel.
SPLITS = {"aten.detach.default"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[str(func)] += str(func) not in SPLITS
        return func(*args, **(kwargs or {}))


def warm_call(verb, agents, device):
    team = our_team(agents).to(device)
    x = team.rand().clone()
    mask = team.select("action").zero()
    for member, spec in zip(mask.unbind(0), team):
        member["action"] = torch.ones(spec["action"].n, dtype=torch.bool, device=device)
    call = {
        "rand": team.rand,
        "masked rand": lambda: team.rand(mask=mask),
        "zero": team.zero,
        "is_in": lambda: team.is_in(x),
        "project": lambda: team.project(x),
    }[verb]
    call()
    return call


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("verb", ["rand", "masked rand", "zero", "is_in", "project"])
def test_operations_do_not_grow_with_agents(verb, device):
    counts = []
    for agents in 8, 128:
        call = warm_call(verb, agents, device)
        with Operations() as operations:
            call()
        counts.append(operations.counts)
    assert counts[0] == counts[1]
    assert counts[0].total() >= 14


@cuda
@pytest.mark.parametrize("verb", ["rand", "masked rand", "is_in"])
def test_at_most_one_synchronisation(verb):
    call = warm_call(verb, 64, "cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) <= 1


@cuda
def test_faults_are_found_on_a_gpu():
    team = our_team(8).cuda()
    x = team.rand()
    x[5]["lidar"][0] = -1
    assert [(v.key, v.index) for v in team.violations(x)] == [(("lidar",), (5,))]
    assert team.is_in(team.project(x))


def test_values_off_the_cpu_are_not_read_while_they_are_checked():
    # A meta tensor has no values, so any early read would raise.
    team, audit = our_team(8).to("meta"), Audit()
    leaves = [leaf for kind in team.kinds for leaf in team[kind[0]].values()]
    with Operations() as operations:
        team.rand()
        for leaf in leaves:
            leaf._audit_values(leaf.rand(), None, audit)
    assert operations.counts["aten.all.default"] == len(leaves) - 1  # any uint8 is a pixel
