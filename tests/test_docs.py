"""Runs the Python blocks of the README and the manual, and the examples, as a reader would."""

import multiprocessing
import re
from pathlib import Path
from textwrap import dedent

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# These train for minutes, so they have tests of their own, with fewer steps.
TRAINING = {"mappo.py", "recurrent.py", "self_play.py", "vdn.py"}


def script_of(markdown):
    """The blocks, each on the lines that it has in the page, so that tracebacks point there."""
    script = ""
    for block in BLOCK.finditer(markdown):
        line = markdown.count("\n", 0, block.start(2))
        script += "\n" * (line - script.count("\n")) + dedent(block[2])
    return script


def run(script, folder):
    """In a process of its own, forked from one that has spent the seconds on importing torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tensordict", "pettingzoo", "mpe2"])
    code = f"""
import os, runpy, sys
os.chdir({str(folder)!r})
sys.argv = [{str(script)!r}]
os.dup2(os.open("output.log", os.O_WRONLY | os.O_CREAT), 1)
os.dup2(1, 2)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
    process = context.Process(target=exec, args=(code, {}))
    process.start()
    process.join()
    assert process.exitcode == 0, (folder / "output.log").read_text("utf-8")[-4000:]


def name_of(path):
    return str(path.relative_to(ROOT))


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.name not in TRAINING]


def test_blocks_keep_their_lines():
    page = "text\n```python\na\n```\n```sh\nb\n```\n- item\n  ```python\n  c\n  ```\n"
    assert script_of(page) == "\n\na\n" + "\n" * 6 + "c\n"


@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p.read_text("utf-8"))], ids=name_of)
def test_page(page, tmp_path):
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(script_of(page.read_text("utf-8")), "utf-8")
    run(script, tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_example(example, tmp_path):
    run(example, tmp_path)
