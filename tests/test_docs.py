"""Runs the Python blocks of the README and the manual, and the examples, as a reader would.

A `text` block right after a Python block is what that prints, and is checked. To write those blocks
anew from a run: python -m tests.test_docs PAGE...
"""

import multiprocessing
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import dedent

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"\n\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)
END = "<end of block>\n"
# These train for minutes, so they have tests of their own, with fewer steps.
TRAINING = {"entities.py", "mappo.py", "recurrent.py", "self_play.py", "vdn.py"}


def script_of(markdown):
    """The blocks, each on the lines that it has in the page, so that tracebacks point there."""
    script = ""
    for block in BLOCK.finditer(markdown):
        line = markdown.count("\n", 0, block.start(2))
        script += "\n" * (line - script.count("\n")) + dedent(block[2])
        script += f"print({END!r}, end='', flush=True)\n"
    return script


def run(script, folder):
    """In a process of its own, forked from one that has spent the seconds on importing torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tensordict", "pettingzoo", "mpe2"])
    code = f"""
import os, runpy, sys
os.chdir({str(folder)!r})
os.environ.update(RL_LOGGING_LEVEL="WARNING", PYGAME_HIDE_SUPPORT_PROMPT="1")
sys.argv = [{str(script)!r}]
os.dup2(os.open("output.log", os.O_WRONLY | os.O_CREAT), 1)
os.dup2(os.open("errors.log", os.O_WRONLY | os.O_CREAT), 2)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
    process = context.Process(target=exec, args=(code, {}))
    process.start()
    process.join()
    assert process.exitcode == 0, (folder / "errors.log").read_text("utf-8")[-4000:]
    return (folder / "output.log").read_text("utf-8")


def with_real_outputs(markdown, folder):
    """The page, with what each Python block prints in the `text` block that follows it."""
    script = folder / "page.py"
    script.write_text(script_of(markdown), "utf-8")
    printed = run(script, folder).split(END)
    for block, output in reversed(list(zip(BLOCK.finditer(markdown), printed))):
        if shown := OUTPUT.match(markdown, block.end()):
            lines = "".join(line.rstrip() + "\n" for line in output.splitlines())
            markdown = markdown[: shown.start(1)] + lines + markdown[shown.end(1) :]
    return markdown


def name_of(path):
    return str(path.relative_to(ROOT))


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.name not in TRAINING]


def test_blocks_keep_their_lines():
    page = "text\n```python\na\n```\n```sh\nb\n```\n- item\n  ```python\n  c\n  ```\n"
    lines = script_of(page).splitlines()
    assert (lines.index("a"), lines.index("c")) == (2, 9)


def test_a_wrong_output_shows(tmp_path):
    page = "```python\nprint(1)\n```\n\n```python\nprint(2)\n```\n\n```text\n3\n```\n"
    assert with_real_outputs(page, tmp_path) == page.replace("3", "2")


@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p.read_text("utf-8"))], ids=name_of)
def test_page(page, tmp_path):
    markdown = page.read_text("utf-8")
    assert with_real_outputs(markdown, tmp_path) == markdown


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_example(example, tmp_path):
    run(example, tmp_path)


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        with TemporaryDirectory() as folder:
            page.write_text(with_real_outputs(page.read_text("utf-8"), Path(folder)), "utf-8")
