"""The commands and their options. Each imports its work late, so `--help` needs no torch."""

import sys
from contextlib import ExitStack, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from marlspec.cli.arguments import Simulator, read_arguments
from marlspec.cli.output import ClosedPipe, cause_of, claim_stdout, count, say, text_stream

FINE, FOUND, CANT_RUN = 0, 1, 2
CLOSED_PIPE = 141  # What a shell reports for a program that SIGPIPE ended.

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})

Env = Annotated[
    str,
    typer.Argument(
        metavar="ENV",
        help="A module (mpe2.simple_tag_v4), module:factory, an id (classic/tictactoe-v3), "
        "or with --from, a VMAS scenario or a Gymnasium id.",
    ),
]
Source = Annotated[str, typer.Argument(help="An env, or a file from `inspect --json`.")]
From = Annotated[Simulator, typer.Option("--from", help="The simulator that the env is for.")]
Args = Annotated[
    list[str] | None,
    typer.Option(
        "--arg",
        metavar="NAME=VALUE",
        help="An argument for the env, or for its adapter (groups, kinds, ...). Repeatable.",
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
    """Inspect, check and run envs whose agents differ.

    Exit status: 0 fine, 1 faults or differences found, 2 can't run, 141 output was closed.
    """


@app.command()
def inspect(
    env: Annotated[
        str, typer.Argument(metavar="SOURCE", help="An env, a spec file, or the folder of a save.")
    ],
    json: Annotated[bool, typer.Option("--json", help="Print the specs as JSON.")] = False,
    simulator: From = Simulator.PETTINGZOO,
    arg: Args = None,
) -> int:
    """Show the kinds of agents with their keys, shapes and bounds, or what a save holds."""
    arguments, out = read_arguments(arg), claim_stdout()
    from marlspec import storage
    from marlspec.cli.saves import show_save
    from marlspec.cli.sources import is_spec_file, open_env, save_at
    from marlspec.cli.specs import lengths_in_play, show_lengths, show_specs
    from marlspec.envs.agents import kind_names
    from marlspec.specs.base import TensorSpec

    spec: TensorSpec | None
    folder, ids, names, lengths = save_at(env), None, None, None
    if folder is None and (env.endswith(".py") or not is_spec_file(env)):
        with open_env(env, simulator, arguments) as opened:
            spec, ids = opened.specs, opened.groups
            names = kind_names(opened.kinds, ids)
            lengths = None if json else lengths_in_play(opened)
    elif arguments:
        raise ValueError(f"--arg is for envs, and {env!r} is a file or a folder")
    elif folder is None:
        spec = storage.read_spec(env)
    else:
        data, spec = storage.load(folder)
        if not json:
            show_save(out, data)
            return FINE
    if spec is None:
        raise ValueError(f"the save {env!r} has no spec: leave out --json")
    if json:
        print(spec.to_json(), file=out.file, flush=True)
    else:
        show_specs(out, spec, ids, names)
    if lengths:
        show_lengths(out, lengths)
    return FINE


@app.command()
def check(
    env: Env,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many steps to take.")] = 200,
    seed: Seed = 0,
    simulator: From = Simulator.PETTINGZOO,
    arg: Args = None,
) -> int:
    """Take random steps, and report where the env breaks its own specs."""
    arguments, out = read_arguments(arg), claim_stdout()
    from marlspec.cli.sources import open_env
    from marlspec.envs.check.specs import audit_env

    with open_env(env, simulator, arguments) as opened:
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
    file: Annotated[
        Path | None, typer.Option("--video", metavar="FILE", help="Film it, as .gif or .mp4.")
    ] = None,
    simulator: From = Simulator.PETTINGZOO,
    arg: Args = None,
) -> int:
    """Play one episode with random legal actions, and show each agent's return."""
    arguments, out = read_arguments(arg), claim_stdout()
    from marlspec.cli.episode import Episode, Film
    from marlspec.cli.sources import open_env, open_to_film

    with ExitStack() as stack:
        video = None if file is None else stack.enter_context(Film(file))
        opener = open_env if video is None else open_to_film
        opened = stack.enter_context(opener(env, simulator, arguments))
        episode = Episode(opened, keep_data=folder is not None)
        episode.play(steps, seed, video)
        # Each of the three results is given, even if one before it fails. They run last to first.
        with ExitStack() as results:
            if video is not None:
                results.callback(video.save, out)
            if folder is not None:
                results.callback(episode.save, folder, out)
            episode.show(out)
    return FINE


@app.command()
def diff(a: Source, b: Source, simulator: From = Simulator.PETTINGZOO, arg: Args = None) -> int:
    """List what differs between the specs of two envs or spec files."""
    arguments, out = read_arguments(arg), claim_stdout()
    from marlspec.cli.sources import differences

    lines = differences([a, b], simulator, arguments)
    for line in lines or ["No differences."]:
        say(out, line)
    return FOUND if lines else FINE


def main() -> NoReturn:
    """Runs the command in `sys.argv`, and ends the process with its status."""
    try:
        with redirect_stdout(text_stream(1)):
            status = app(sys.argv[1:] or ["--help"], prog_name="marlspec", standalone_mode=False)
    except ClosedPipe:
        status = CLOSED_PIPE
    except (Exception, SystemExit) as error:
        # typer hides an env's `BrokenPipeError` and `EOFError` behind errors of its own.
        hidden = error.__context__ if isinstance(error, SystemExit | typer.Abort) else None
        with suppress(ClosedPipe):
            print(f"marlspec: {cause_of(hidden or error)}", file=text_stream(2))
        status = CANT_RUN
    sys.exit(status)
