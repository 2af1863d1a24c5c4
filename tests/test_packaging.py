"""The package as a user gets it: built, and installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENV = "mpe2.simple_speaker_listener_v4"
MAIN_JOB = f"""
import sys
import marlspec

assert marlspec.__file__.startswith(sys.prefix), marlspec.__file__
for name in marlspec.__all__:
    getattr(marlspec, name)
env = marlspec.from_pettingzoo({ENV!r})
marlspec.check_env_specs(env)
team = env.rollout(5)["agents"]
print([tuple(team[:, i]["observation"].shape) for i in range(2)])
"""


def run(*command, cwd, status=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built through the sdist, from a copy, so that the checkout stays as it is."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "marlspec", source / "marlspec")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a new venv. The installs share it, since torch takes minutes to install."""
    folder = tmp_path_factory.mktemp("home")
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    return folder


def test_the_wheel_holds_every_source_file(wheel):
    sources = (path for path in (ROOT / "marlspec").rglob("*") if "__pycache__" not in path.parts)
    expected = {path.relative_to(ROOT).as_posix() for path in sources if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert found == expected >= {"marlspec/py.typed", "marlspec/__init__.pyi"}


@pytest.mark.install
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_does_the_main_job(origin, wheel, home):
    python, marlspec = home / "venv/bin/python", home / "venv/bin/marlspec"
    # Older pips refuse a git URL without a host.
    repository = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    url = wheel.as_uri() if origin == "wheel" else repository
    run(python, "-m", "pip", "uninstall", "-y", "marlspec", cwd=home)
    assert not marlspec.exists()
    options = ("--no-compile", "-c", ROOT / "constraints.txt")
    run(python, "-m", "pip", "install", *options, f"marlspec[mpe] @ {url}", cwd=home)

    assert run(python, "-c", MAIN_JOB, cwd=home).stdout.endswith("[(5, 3), (5, 11)]\n")
    assert "uneven" in run(marlspec, "inspect", ENV, cwd=home).stdout
    assert "after 25 steps" in run(marlspec, "rollout", ENV, "--out", origin, cwd=home).stdout
    (line,) = run(marlspec, "inspect", "classic/chess-v6", cwd=home, status=2).stderr.splitlines()
    assert 'pip install ".[classic]"' in line
