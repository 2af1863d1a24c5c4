"""The commands and their options. Each imports its work late, so `--help` needs no torch."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from marlspec.cli.arguments import read_arguments
from marlspec.cli.output import cause_of, claim_stdout, count, say

FINE, FOUND, CANT_RUN = 0, 1, 2

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})

Env = Annotated[
    str,
    typer.Argument(
        metavar="ENV",
        help="A module (mpe2.simple_tag_v4), module:factory, or an id (classic/tictactoe-v3).",
    ),
]
Source = Annotated[str, typer.Argument(help="An env, or a file from `inspect --json`.")]
Args = Annotated[
    list[str] | None,
    typer.Option(
        "--arg",
        metavar="NAME=VALUE",
        help="An argument for the env, or for from_pettingzoo (groups, roster, ...). Repeatable.",
    ),
]
Seed = Annotated[
    int, typer.Option(min=0, metavar="S", help="The seed of the env and of the random actions.")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"marlspec {version('marlspec')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Inspect, check and run PettingZoo envs whose agents differ.

    Exit status: 0 fine, 1 faults or differences found, 2 can't run.
    """


@app.command()
def inspect(
    env: Env,
    json: Annotated[bool, typer.Option("--json", help="Print the specs as JSON.")] = False,
    arg: Args = None,
) -> int:
    """Show the kinds of agents, with their keys, shapes, dtypes and bounds."""
    arguments, out = read_arguments(arg), claim_stdout()
    from marlspec.cli.sources import open_env
    from marlspec.cli.tables import show_specs

    with open_env(env, arguments) as opened:
        if json:
            print(opened.specs.to_json(), file=out.file, flush=True)
        else:
            show_specs(out, opened)
    return FINE


@app.command()
def check(
    env: Env,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many steps to take.")] = 200,
    seed: Seed = 0,
    arg: Args = None,
) -> int:
    """Take random steps, and report where the env breaks its own specs."""
    arguments, out = read_arguments(arg), claim_stdout()
    from marlspec.cli.sources import open_env
    from marlspec.envs.check import audit_env

    with open_env(env, arguments) as opened:
        report = audit_env(opened, steps=steps, seed=seed)
    for line in report.faults:
        say(out, line, label="fault", style="bold red")
    for line in report.warnings:
        say(out, line, label="warning", style="yellow")
    faults, warnings = count(len(report.faults), "fault"), count(len(report.warnings), "warning")
    say(out, f"{env}: {faults}, {warnings} (--steps {steps} --seed {seed})")
    return FOUND if report.faults else FINE


@app.command()
def rollout(
    env: Env,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="The most steps to take.")] = 1000,
    seed: Seed = 0,
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Save the rollout in this folder.")
    ] = None,
    arg: Args = None,
) -> int:
    """Play one episode with random legal actions, and show each agent's return."""
    arguments, out = read_arguments(arg), claim_stdout()
    from marlspec.cli.episode import Episode
    from marlspec.cli.sources import open_env
    from marlspec.cli.tables import show_returns

    with open_env(env, arguments) as opened:
        episode = Episode(opened, keep_data=folder is not None)
        episode.play(steps, seed)
        show_returns(out, episode)
        if folder is not None:
            episode.save(folder)
            say(out, f"Saved to {folder}")
    return FINE


@app.command()
def diff(a: Source, b: Source, arg: Args = None) -> int:
    """List what differs between the specs of two envs or spec files."""
    arguments, out = read_arguments(arg), claim_stdout()
    from marlspec import storage
    from marlspec.cli.sources import read_specs

    lines = storage.diff(*read_specs([a, b], arguments))
    for line in lines or ["No differences."]:
        say(out, line)
    return FOUND if lines else FINE


def main() -> NoReturn:
    """Runs the command in `sys.argv`, and ends the process with its status."""
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="marlspec", standalone_mode=False)
    except Exception as error:
        print(f"marlspec: {cause_of(error)}", file=sys.stderr)
        status = CANT_RUN
    sys.exit(status)
