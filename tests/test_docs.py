"""Runs the Python blocks of the README and the manual, and the examples, as a reader would."""

import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# These train for minutes, so they have tests of their own, with fewer steps.
TRAINING = {"mappo.py", "recurrent.py"}


def script_of(markdown):
    """The blocks, each on the lines that it has in the page, so that tracebacks point there."""
    script = ""
    for block in BLOCK.finditer(markdown):
        line = markdown.count("\n", 0, block.start(2))
        script += "\n" * (line - script.count("\n")) + dedent(block[2])
    return script


def run(script, folder):
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr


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
