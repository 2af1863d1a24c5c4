"""The adapter against the documented loop, under PettingZoo's wrappers and some of SuperSuit's."""

import warnings

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4
from pettingzoo.utils import conversions, wrappers
from supersuit import (
    agent_indicator_v0,
    clip_reward_v0,
    frame_stack_v2,
    pad_observations_v0,
    sticky_actions_v0,
)

from marlspec import from_pettingzoo
from tests.adapters.pettingzoo.oracle import play_beside
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box

PICTURE = spaces.Box(0, 255, (2, 2, 3), np.uint8)
ARGUMENTS = {
    "DelayObservation": [2],
    "DtypeObservation": [np.float64],
    "FrameSkip": [2],
    "MaxObservation": [2],
    "MultiEpisode": [2],
    "NanNoop": [0],
    "ReshapeObservation": [(2, 1)],
    "ScaleAction": [1.0],
    "StickyAction": [0.5],
    "TerminateIllegal": [-1],
}
# The two that record videos need a package for that, and change no data.
NAMES = [
    name
    for name, value in vars(wrappers).items()
    if isinstance(value, type) and not name.startswith("RecordVideo")
]


def toy(form, name=""):
    """Three agents, of whom one leaves early."""
    sees = PICTURE if name.startswith("ColorReduction") else box(2)
    does = box(2) if name.startswith(("ClipOut", "ScaleAction", "NanZeros")) else spaces.Discrete(3)
    # This one clears all flags, so the documented loop can't tell how an agent left.
    leaves = 9 if name == "MultiEpisodeParallelEnv" else 4
    roles = Role(sees, does), Role(sees, does, leaves=leaves), Role(sees, does)
    masks = "info" if name.startswith("TerminateIllegal") else None
    raw = form(*roles, length=7, open_eyed=True, masks=masks)
    raw.render_mode, raw.metadata = "human", {"render_modes": ["human"]}
    if form is InTurns:
        raw.step = _clearing(raw, raw.step)
    return raw


def _clearing(raw, step):
    """Wrappers that add up `rewards` count on a `None` step to clear them."""

    def clearing_step(action):
        step(action)
        if action is None:
            raw._clear_rewards()

    return clearing_step


def compare(make):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert play_beside(from_pettingzoo(make()), make())["done"]
    ours = [str(warning.message) for warning in caught if "marlspec" in warning.filename]
    assert not ours


@pytest.mark.parametrize("name", NAMES)
def test_pettingzoos_wrappers(name):
    arguments = next((given for start, given in ARGUMENTS.items() if name.startswith(start)), [])
    forms = [Together] if "Parallel" in name else [InTurns] + [Together] * ("FrameStack" in name)
    for form in forms:
        compare(lambda form=form: getattr(wrappers, name)(toy(form, name), *arguments))


def test_pettingzoos_conversions():
    compare(lambda: conversions.parallel_to_aec(toy(Together)))


@pytest.mark.parametrize("form", ["env", "parallel_env"])
@pytest.mark.parametrize(
    "wrap",
    [
        agent_indicator_v0,
        lambda env: frame_stack_v2(env, 2),
        lambda env: clip_reward_v0(env, -2, 2),
        lambda env: sticky_actions_v0(env, 0.5),
    ],
)
def test_supersuits_wrappers(form, wrap):
    make = getattr(simple_speaker_listener_v4, form)
    compare(lambda: wrap(pad_observations_v0(make(max_cycles=3))))
