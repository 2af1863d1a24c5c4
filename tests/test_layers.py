import ast
import re
import subprocess
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest

from marlspec import extras

ROOT = Path(__file__).parents[1]
OWN = r"(self|cls|super\(\))\.\w+$"
OPTIONAL = {
    "vmas",
    "imageio",
    "ray",
    "torchrl",
    "mpe2",
    "magent2",
    "matplotlib",
    "pygame",
    "supersuit",
}


def packages_loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    return {name.partition(".")[0] for name in output.split()}


def test_imports_point_down():
    linter = Path(sysconfig.get_path("scripts"), "lint-imports")
    result = subprocess.run([linter, "--no-cache"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_layer_uses_the_private_members_of_another():
    package, own, used = ROOT / "marlspec", defaultdict(set), set()
    for path in package.rglob("*.py"):
        layer = path.relative_to(package).parts[0]
        if layer in ("transforms", "vector") or path.name == "deploy.py":
            layer = "envs"  # They wrap envs, by the hooks that `EnvBase` has for that.
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef):
                own[layer].add(node.name)
            elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
                own[layer].add(node.attr if isinstance(node, ast.Attribute) else node.id)
            elif isinstance(node, ast.Attribute) and not re.match(OWN, ast.unparse(node)):
                used.add((layer, node.attr, path.name))
    ours = {name for names in own.values() for name in names if re.match("_[a-z]", name)}
    ours.remove("_tensordict")  # That one is tensordict's.
    assert not {use for use in used if use[1] in ours - own[use[0]]}


def test_the_package_and_the_command_line_load_without_torch():
    loaded = packages_loaded_by("import marlspec, marlspec.cli, marlspec.extras")
    assert not loaded & {"torch", "tensordict", "numpy", "gymnasium", "pettingzoo", *OPTIONAL}


def test_no_public_name_loads_an_optional_dependency():
    loaded = packages_loaded_by("from marlspec import *")
    assert "torch" in loaded
    assert not loaded & OPTIONAL


def test_require_gives_the_module_or_the_install_command(monkeypatch):
    assert extras.require("sys", "ray") is sys
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r'^ray is not installed: run pip install "\.\[ray\]".*$'):
        extras.require("ray", "ray")


@pytest.mark.parametrize(
    ("absent", "module", "extra"),
    [
        ("mpe2", "mpe2.simple_v3", "mpe"),
        ("magent2", "magent2.environments.battle_v4", "magent"),
        ("chess", "pettingzoo.classic.chess.chess", "classic"),
        ("pymunk", "pettingzoo.butterfly.pistonball.pistonball", "butterfly"),
        ("pygame", "pettingzoo.sisl.pursuit.pursuit", "sisl"),
    ],
)
def test_explain_names_the_extra_of_a_family(absent, module, extra):
    script = f"""
import sys
from marlspec.extras import explain

class Absent:
    def find_spec(name, *_):
        if name == {absent!r}:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent)
try:
    import {module}
except ImportError as error:
    print(explain(error))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert f'{absent} is not installed: run pip install ".[{extra}]"' in output


@pytest.mark.parametrize("module", ["no_such_package", "mpe2.no_such_env"])
def test_explain_leaves_a_wrong_name_alone(module):
    with pytest.raises(ImportError) as caught:
        __import__(module)
    assert extras.explain(caught.value) is caught.value
