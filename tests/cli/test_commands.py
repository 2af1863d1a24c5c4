"""The commands on PettingZoo envs, their exit status and their errors."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
from tensordict import assert_close

import marlspec as ms
from marlspec.cli.arguments import read_arguments
from tests.cli.running import HERE, MARLSPEC, returns, rows, run

SPEAKER = "mpe2.simple_speaker_listener_v4"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "rollout"),
        (["--help"], "inspect"),
        (["rollout", "--help"], "--steps"),
        (["--version"], f"marlspec {version('marlspec')}"),
    ],
)
def test_help_and_version_need_no_torch(words, expected):
    command = [sys.executable, "-X", "importtime", "-m", "marlspec", *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize("name", ["Team", "vector"])
def test_inspect_shows_the_lengths_that_lists_have_in_play(name):
    assert rows(run("inspect", f"toy_envs:{name}").stdout)[-1] == [
        "agents.observation.[b]track",
        "0..4",
    ]


def test_inspect_shows_the_specs_of_an_env_that_cant_play():
    output = run("inspect", "toy_envs:Team", "--arg", "fault=raise").stdout
    assert "one of 7" in output and "random play failed: ZeroDivisionError" in output


def test_inspect_marks_keys_and_keeps_names_as_text():
    names = ["[red]a\x1b[2J", *(f"[/b]:smile:{i}" for i in range(6))]
    output = run("inspect", "toy_envs:Team", "--arg", f"names={names}").stdout
    assert "Group 'agents': 7 agents of 2 kinds" in output
    table = rows(output)
    assert table[1][:2] == ["0", r"[red]a\x1b[2J"]
    assert [row[1] for row in table[4:8]] == [names[1], names[2], "... 3 more", names[6]]
    assert [row[2:] for row in table[1:6]] == [
        ["observation.[b]track", "(-1,)", "int64", "one of 7", "exclusive, dynamic"],
        ["observation.eye", "(2,)", "float32", "[0, 9]", "uneven"],
        ["action", "()", "int64", "one of 2", ""],
        ["observation.eye", "(3,)", "float32", "[0, 9]", "uneven"],
        ["action", "()", "int64", "one of 2", ""],
    ]


def test_arguments_reach_both_the_env_and_the_adapter():
    arguments = ["--arg", "continuous_actions=true", "--arg", "groups=name", "--arg", "state=True"]
    output = run("inspect", SPEAKER, *arguments).stdout
    assert "Group 'listener': 1 agent of 1 kind" in output
    assert ["", "", "action", "(5,)", "float32", "[0, 1]", ""] in rows(output)
    assert ["state", "(14,)", "float32", "any"] in rows(output)


def test_json_stays_clean_and_diff_reads_it(tmp_path):
    command = [MARLSPEC, "inspect", "toy_envs:noisy", "--json"]
    result = subprocess.run(command, cwd=HERE, capture_output=True, text=True, check=True)
    assert "Traceback" not in result.stderr
    assert ms.from_json(result.stdout) == ms.from_pettingzoo("tests.cli.toy_envs:Team").specs
    assert result.stderr.count("noise") == 3
    file = tmp_path / "specs"
    file.write_text(result.stdout)
    assert run("diff", file, "toy_envs:Team").stdout == "No differences.\n"
    (line,) = run("diff", file, "toy_envs:Team", "--arg", "width=4", status=1).stdout.splitlines()
    assert re.search(r"agent 'tank'.*'eye'.*shape \(3,\) != \(4,\)", line)


def test_check_passes_a_turn_based_game():
    assert "0 faults" in run("check", "classic/tictactoe-v3", "--steps", "30").stdout


def test_check_fails_on_a_fault_but_not_on_a_warning():
    output = run("check", "toy_envs:Team", "--arg", "fault=bounds", status=1).stdout
    assert re.search(r"^fault: step 2, agent 'tank'.*'eye'.*11", output, re.MULTILINE)
    assert "1 fault, 0 warnings" in output
    output = run("check", "toy_envs:Team", "--arg", "fault=dtype").stdout
    assert re.search(r"^warning: .*'tank'.*float64", output, re.MULTILINE)


@pytest.mark.parametrize("name", [SPEAKER, "classic/tictactoe-v3", "tests.cli.toy_envs:Team"])
def test_rollout_shows_and_saves_what_the_library_gives(name, tmp_path):
    result = run("rollout", name.removeprefix("tests.cli."), "--seed", "3", "--out", tmp_path)
    env = ms.from_pettingzoo(name)
    env.set_seed(3)
    expected = env.rollout(100, return_contiguous=not env.specs.is_dynamic)
    totals = expected["next", "agents", "reward"].sum(0).flatten().tolist()
    assert returns(result.stdout) == pytest.approx(
        dict(zip(env.groups["agents"], totals)), abs=1e-3
    )
    assert f"after {len(expected)} steps" in result.stdout
    assert "Steps" not in result.stderr
    data, spec = ms.load(tmp_path)
    assert data.names == ["time"]
    for found, step in zip(data.unbind(0), expected.unbind(0), strict=True):
        assert_close(found, step)
    spec.assert_is_in(data)


def test_agents_that_share_a_slot_get_their_own_returns():
    output = run("rollout", "toy_envs:Relay", "--arg", "roster=2").stdout
    assert returns(output) == {"0": 2, "1": 20, "2": 200}
    assert "terminated after 6 steps" in output


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    output = run("rollout", "toy_envs:Team", "--steps", "2", stderr=theirs).stdout
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # Linux reports the end of a terminal as an error.
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert b"2/2" in shown
    assert returns(output) == {"scout": 2, "tank": 4}
    assert "Stopped after 2 steps" in output


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    "words",
    [
        ["check", "toy_envs:Team", "--steps", "3"],
        ["check", "toy_envs:Team", "--steps", "3", "--arg", "fault=bounds"],
        ["inspect", "toy_envs:Team"],
        ["inspect", "toy_envs:Team", "--json"],
        ["diff", "toy_envs:Team", "toy_envs:Team"],
        ["rollout", "toy_envs:Team"],
        ["--version"],
    ],
    ids=" ".join,
)
def test_a_closed_pipe_is_no_fault(words, closed_pipe):
    assert run(*words, stdout=closed_pipe, status=141).stderr == ""


def test_a_process_ends_quietly_on_a_closed_pipe(closed_pipe):
    result = subprocess.run([MARLSPEC, "--help"], stdout=closed_pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_closed_pipe_loses_no_save_and_hides_no_error(closed_pipe, tmp_path):
    run("rollout", "toy_envs:Team", "--out", tmp_path, stdout=closed_pipe, status=141)
    assert len(ms.load(tmp_path)[0]) == 4
    run("check", "toy_envs:Relay", stdout=closed_pipe, stderr=closed_pipe, status=2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["frobnicate"], "No such command"),
        (["inspect"], "Missing argument"),
        (["rollout", SPEAKER, "--steps", "0"], "--steps"),
        (["inspect", SPEAKER, "--arg", "N"], "expected --arg NAME=VALUE, found 'N'"),
        (["inspect", "[/no]such"], r"unknown env '\[/no\]such'"),
        (["inspect", "toy_envs:Team", "--arg", "size=3"], "unexpected keyword argument 'size'"),
        (["check", "toy_envs:Relay"], "roster"),
        (
            ["rollout", "toy_envs:Team", "--arg", "fault=raise"],
            r"ZeroDivisionError: first line; second \[red\]line \(.*toy_envs\.py:\d+\)",
        ),
        (["rollout", "toy_envs:Team", "--out", "."], "tests/cli"),
        (["check", "toy_envs:Team", "--arg", "fault=exit"], r"SystemExit: 1 \(.*toy_envs\.py"),
        (["check", "toy_envs:Team", "--arg", "fault=pipe"], "BrokenPipeError: the game's server"),
        (
            ["rollout", "toy_envs:vector", "--arg", "fault=raise"],
            r"env 0 raised ZeroDivisionError: first line.*line \(.*toy_envs\.py:\d+\)$",
        ),
        (["inspect", "toy_envs:Team", "--arg", "size=3", "--arg", "groups=kind"], "'size'"),
        (["check", "toy_envs:Picky"], "not subscriptable.*reset_options="),
        (["diff", "../storage/samples/v1/save", "toy_envs:Team"], "found the save"),
        (["inspect", "toy_envs.py"], "without '.py'"),
        (["inspect", "navigation"], "unknown env 'navigation'.*--from vmas"),
        (["inspect", "navigation", "--from", "unity"], "--from.*'vmas'"),
        (["check", "navigaton", "--from", "vmas"], "scenario 'navigaton'.*'navigation'"),
        (["check", "CartPole-v1", "--from", "gymnasium"], "single-agent env"),
        (["check", "Nowhere-v0", "--from", "gymnasium"], "unknown Gymnasium id.*'package:id'"),
        (["check", "toy_envs:Mistyped", "--from", "gymnasium"], "Nor has the module a factory"),
        (["check", "toy_envs:foraging"], "pass --from gymnasium"),
        (["inspect", "../adapters"], "not a save"),
        (["inspect", "absent.json", "--arg", "N=2"], "--arg is for envs"),
        (["diff", "absent.json", "absent.json"], "No such file.*absent.json"),
        (["diff", "toy_envs.py", "toy_envs.py"], "toy_envs.py.*JSON"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_what_cant_run_gets_one_line(words, cause):
    (line,) = run(*words, status=2).stderr.splitlines()
    assert re.match(f"marlspec: .*{cause}", line)


def test_values_of_arguments():
    options = ["a=false", "b=None", "c=1e-3", "d=x=y", "e='7'", 'f={"k": [true]}', "g="]
    values = [False, None, 0.001, "x=y", "7", {"k": [True]}, ""]
    assert read_arguments(options) == dict(zip("abcdefg", values))
    with pytest.raises(ValueError, match="twice"):
        read_arguments(["a=1", "a=2"])
    with pytest.raises(ValueError, match="quoted strings"):
        read_arguments(["roster=[a, b]"])
