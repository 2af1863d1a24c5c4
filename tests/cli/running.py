"""Runs the command line in this process, as a new one would first spend seconds on importing."""

import os
import sys
import sysconfig
import warnings
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import pytest

from marlspec.cli import main

HERE = Path(__file__).parent
MARLSPEC = Path(sysconfig.get_path("scripts"), "marlspec")


class Output(NamedTuple):
    stdout: str
    stderr: str


def run(*words, status=0, stdout=None, stderr=None):
    """What reaches descriptors 1 and 2, unless `stdout` or `stderr` gives another for them."""
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
            _redirect(stack, 1, stdout or out.fileno(), redirect_stdout)
            _redirect(stack, 2, stderr or err.fileno(), redirect_stderr)
            stack.enter_context(chdir(HERE))
            patch.setattr(sys, "argv", ["marlspec", *map(str, words)])
            patch.setattr(sys, "path", sys.path.copy())
            with warnings.catch_warnings(record=True) as caught, pytest.raises(SystemExit) as end:
                warnings.simplefilter("default")
                warnings.simplefilter("ignore", DeprecationWarning)
                warnings.simplefilter("ignore", ResourceWarning)
                main()
        err.writelines(f"{warning.message}\n" for warning in caught)
        out.seek(0), err.seek(0)
        output = Output(out.read(), err.read())
    assert end.value.code == status, output.stdout + output.stderr
    assert "Traceback" not in output.stderr
    return output


def _redirect(stack, descriptor, target, redirect):
    saved = os.dup(descriptor)
    stack.callback(os.close, saved)
    stack.callback(os.dup2, saved, descriptor)
    os.dup2(target, descriptor)
    stack.enter_context(redirect(os.fdopen(descriptor, "w", buffering=1, closefd=False)))


def rows(output):
    lines = (line.split("│")[1:-1] for line in output.splitlines() if "│" in line)
    return [[cell.strip() for cell in line] for line in lines]


def returns(output):
    return {agent: float(value) for _, agent, value in rows(output)[1:]}
