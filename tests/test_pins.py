"""The package installs on every Python that vLLM runs on, and names the others."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import metadata, version
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
CANDIDATES = [f"3.{minor}" for minor in range(8, 20)]
PYTHONS = list(SpecifierSet(metadata("vllm")["Requires-Python"]).filter(CANDIDATES))


def test_the_package_and_the_makefile_take_the_pythons_that_vllm_takes():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert list(SpecifierSet(project["requires-python"]).filter(CANDIDATES)) == PYTHONS
    assert re.search("^PYTHONS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split() == PYTHONS


@pytest.mark.slow
@pytest.mark.parametrize("python", PYTHONS)
def test_the_pins_resolve_to_wheels_and_leave_nothing_open(python):
    options = "--all-extras --constraints constraints.txt --only-binary :all: --no-header --no-annotate"
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", "pyproject.toml", *options.split()]
    done = subprocess.run([*command, "--python-version", python], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"vllm=={version('vllm')}" in done.stdout.split()
    assert set(done.stdout.split()) <= set((ROOT / "constraints.txt").read_text().split())


@pytest.mark.parametrize("other", ["3.10", "3.15"])
def test_another_python_is_refused_by_name(tmp_path, other):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).symlink_to(ROOT / name)
    (python := tmp_path / "python").write_text(f"#!/bin/sh\necho {other}\n")
    python.chmod(0o700)
    done = subprocess.run(["make", "install", f"PYTHON={python}"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert f"is Python {other}, and vLLM runs on {' '.join(PYTHONS)}" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_the_command_tells_its_version():
    done = subprocess.run([sys.executable, "-m", "baton", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"baton {version('baton')}\n"
