"""Rollouts of real envs, saved here and loaded in a new process."""

import subprocess
import sys
from pathlib import Path

import pytest

import marlspec as ms
from tests.storage.equality import anatomy

LOADER = """
import sys
import marlspec
from tests.storage.equality import anatomy

for folder in sys.argv[1:]:
    data, spec = marlspec.load(folder)
    print(repr((anatomy(data), spec.to_json())))
"""


@pytest.mark.newest
def test_rollouts_load_equal_in_a_new_process(tmp_path):
    makers = {
        "ragged": lambda: ms.from_pettingzoo("mpe2.simple_speaker_listener_v4"),
        "turns": lambda: ms.from_pettingzoo("classic/tictactoe-v3", info=True),
        "dynamic": lambda: ms.from_pettingzoo(
            "butterfly/knights_archers_zombies-v11", obs_method="vector-sequence", spawn_delay=2
        ),
    }
    expected = []
    for name, make in makers.items():
        with make() as env:
            env.set_seed(0)
            assert env.observation_spec.is_dynamic == (name == "dynamic")
            rollout = env.rollout(6, return_contiguous=name != "dynamic")
            ms.save(tmp_path / name, rollout, env.specs)
            assert ms.load(tmp_path / name)[1] == env.specs
            if name == "dynamic":
                env.set_seed(0)
                rollout = next(env.batches(6))
            expected.append(repr((anatomy(rollout), env.specs.to_json())))
    command = [sys.executable, "-c", LOADER, *(tmp_path / name for name in makers)]
    found = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert found.splitlines() == expected


def test_a_change_to_an_env_shows_against_its_stored_spec():
    with ms.from_pettingzoo("mpe2.simple_tag_v4") as env:
        stored = env.agent_spec().to_json()
    with ms.from_pettingzoo("mpe2.simple_tag_v4", num_obstacles=3) as env:
        assert ms.diff(ms.from_json(stored), env.agent_spec()) == [
            "members 0, 1, 2, key 'observation': shape (16,) != (18,)",
            "member 3, key 'observation': shape (14,) != (16,)",
        ]
