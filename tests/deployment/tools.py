"""The programs of `make tools`, and the chart as they render it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY, CHART = ROOT / "deploy", ROOT / "deploy" / "helm"


def tool(name):
    path = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return path or pytest.skip(f"needs {name}, which `make tools` installs")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(*flags, **values):
    """The last object of each kind."""
    return {one["kind"]: one for one in render_all(*flags, **values)}


def render_all(*flags, **values):
    text = run(tool("helm"), "template", "demo", CHART, *flags, "--values", "-", input=yaml.safe_dump(values))
    return [one for one in yaml.safe_load_all(text) if one]


def compose(*files, profile="none"):
    flags = [word for file in files for word in ("--file", file)]
    command = [tool("docker-compose"), *flags, "--profile", profile, "config", "--format", "json"]
    return json.loads(run(*command, cwd=DEPLOY, env={"PATH": os.environ["PATH"], "RAY_AUTH_TOKEN": "token"}))


def groups_of(service):
    cluster = service["spec"]["rayClusterConfig"]
    return {"head": cluster["headGroupSpec"]} | {one["groupName"]: one for one in cluster["workerGroupSpecs"]}


def serve_config(service):
    return yaml.safe_load(service["spec"]["serveConfigV2"])
