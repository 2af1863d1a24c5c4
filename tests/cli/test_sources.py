"""Every command on VMAS, Gymnasium and the envs that a factory makes with marlspec."""

import sys

import pytest

import marlspec as ms
from tests.cli import toy_envs
from tests.cli.running import returns, rows, run
from tests.storage.equality import contents

SOURCES = {
    "vmas": ["simple_speaker_listener", "--from", "vmas", "--arg", "num_envs=3"],
    "vmas scenario": ["toy_envs:scenario", "--from", "vmas", "--arg", "n_agents=2"],
    "gymnasium": ["lbforaging:Foraging-5x5-2p-1f-v3", "--from", "gymnasium"],
    "gymnasium factory": [
        *("toy_envs:foraging", "--from", "gymnasium"),
        *("--arg", "players=3", "--arg", "groups=agent"),
    ],
    "dynamic vector": ["toy_envs:vector"],
    "transformed": ["toy_envs:limited", "--arg", "groups=name"],
    "no groups": ["toy_envs:Countdown"],
}
ENVS = {
    "vmas": lambda: ms.from_vmas("simple_speaker_listener", 3),
    "vmas scenario": lambda: ms.from_vmas("dispersion", 1, n_agents=2),
    "gymnasium": lambda: ms.from_gymnasium("lbforaging:Foraging-5x5-2p-1f-v3"),
    "gymnasium factory": lambda: ms.from_gymnasium(toy_envs.foraging(3), groups="agent"),
    "dynamic vector": toy_envs.vector,
    "transformed": lambda: toy_envs.limited("name"),
    "no groups": toy_envs.Countdown,
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_command_takes_it(source, tmp_path):
    words, env = SOURCES[source], ENVS[source]()
    assert "0 faults" in run("check", *words, "--steps", 5).stdout
    (file := tmp_path / "specs.json").write_text(run("inspect", *words, "--json").stdout)
    assert ms.from_json(file.read_text()) == env.specs
    assert run("diff", file, *words).stdout == "No differences.\n"
    shown = (run("inspect", *side).stdout for side in (words, [file]))
    by_id, by_position = (rows(output.partition("Lists in")[0]) for output in shown)
    assert [row[-5:] for row in by_id] == [row[-5:] for row in by_position]
    assert any("action" in row for row in by_id)

    output = run("rollout", *words, "--steps", 6, "--seed", 2, "--out", tmp_path / "save").stdout
    env.set_seed(2)
    expected = env.rollout(6, return_contiguous=not env.specs.is_dynamic)
    data, spec = ms.load(tmp_path / "save")
    for found, step in zip(data.unbind(-1), expected.unbind(-1), strict=True):
        assert contents(found) == contents(step)
    spec.assert_is_in(data)
    earners = env.by_agent(expected["next"]) if env.groups else {"(shared)": expected["next"]}
    means = {name: float(own["reward"].sum(-2).mean()) for name, own in earners.items()}
    assert returns(output) == pytest.approx(means, abs=1e-3)
    saved = [row for row in rows(run("inspect", tmp_path / "save").stdout)[1:] if len(row) == 4]
    assert [float(row[3]) for row in saved] == pytest.approx(list(means.values()), abs=1e-3)
    assert {row[2] for row in saved} == {str(expected.shape[-1])}


def test_a_team_that_speaks_in_dicts():
    words, env = (
        ("toy_envs:in_dicts", "--from", "gymnasium"),
        ms.from_gymnasium(toy_envs.in_dicts()),
    )
    assert "0 faults" in run("check", *words, "--steps", 9).stdout
    env.set_seed(2)
    earners = env.by_agent(env.rollout(6)["next"])
    expected = {name: own["reward"].sum() for name, own in earners.items()}
    assert returns(run("rollout", *words, "--seed", 2).stdout) == expected


def test_state_is_the_adapters_even_if_the_factory_has_such_a_parameter():
    words = "--from", "gymnasium", "--arg", "state=true"
    refusal = run("inspect", "toy_envs:in_dicts", *words, status=2).stderr
    assert "needs a state()" in refusal


def test_a_batch_is_shown_as_one_env():
    output = run("inspect", *SOURCES["vmas"]).stdout
    assert "Batch size: (3,)" in output
    assert ["1", "listener_0", "observation", "(11,)", "float32", "any", "uneven"] in rows(output)


def test_slots_in_a_vector_keep_their_occupants_apart():
    output = run("rollout", "toy_envs:vector", "--arg", "of=Relay", "--arg", "roster=2").stdout
    assert returns(output) == {"0": 2, "1": 20, "2": 200}
    assert "in env 0 was terminated after 6 steps" in output


def test_diff_tells_a_batch_size_once_and_names_agents(tmp_path):
    (file := tmp_path / "specs.json").write_text(ms.from_vmas("simple", 2).specs.to_json())
    words = ["simple", "--from", "vmas", "--arg", "continuous_actions=false"]
    first, second = run("diff", file, *words, status=1).stdout.splitlines()
    assert first == "batch size (2,) != (1,)"
    assert second.startswith("agent 'agent_0', key ") and "n=9" in second


def test_a_missing_simulator_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vmas", None)
    (line,) = run("check", "navigation", "--from", "vmas", status=2).stderr.splitlines()
    assert 'vmas is not installed: run pip install ".[vmas]"' in line
