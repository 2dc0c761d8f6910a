"""The images and the compose files, as far as they can be checked without a Docker engine."""

import os
import re
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from baton.config import Config
from baton.launch.models import find_models
from baton.placement.plan import on_cluster
from tests.deployment.tools import DEPLOY, ROOT, compose, run, tool
from tests.support.servers import ENVIRONMENT

DOCKERFILE = ROOT / "docker" / "Dockerfile"
VARIANTS = [("compose.yaml",), ("compose.yaml", "compose.gpu.yaml"), ("compose.split.yaml",)]


@pytest.mark.parametrize("files", VARIANTS, ids=lambda files: files[-1])
def test_compose_accepts_each_variant_and_all_that_it_names_is_there(files):
    plain, project = compose(*files), compose(*files, profile="monitoring")
    assert project["services"].keys() - plain["services"].keys() == {"prometheus", "grafana"}
    Config(**yaml.safe_load(Path(project["configs"]["baton"]["file"]).read_text()))
    for service in project["services"].values():
        assert all(Path(one["source"]).is_file() for one in service.get("volumes", ()) if one["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        if build := service.get("build"):
            assert f" AS {build['target']}\n" in Path(build["context"], build["dockerfile"]).read_text()
            assert service["image"] == f"baton:{version('baton')}-{build['target']}"


@pytest.mark.parametrize("name", ["bagel", "mammoth", "voxtral"])
def test_the_split_variant_gives_each_stage_a_container_and_its_gpu(name, published, tmp_path):
    services, values = compose("compose.split.yaml")["services"], yaml.safe_load((DEPLOY / f"{name}.yaml").read_text())
    values["models"][0]["source"] = str(published[name].folder)
    config = Config(**values, cluster=yaml.safe_load(services["head"]["environment"]["BATON_CLUSTER"]))
    [model] = on_cluster(find_models(config, tmp_path, None), config, pytest.fail, pytest.fail)
    assert [(stage.group, stage.spec.device) for stage in model.stages] == [("ar", "cuda"), ("second", "cuda")]
    assert all(services[stage.group]["command"][-2:] == ["--group", stage.group] for stage in model.stages)


def test_the_dockerfile_passes_the_linter():
    assert run(tool("dockerfile-utils"), "lint", DOCKERFILE) == ""


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_batons_own_files_reach_an_image_only_in_its_last_layer(target):
    stages = {
        name: text for text in DOCKERFILE.read_text().split("\nFROM ") for name in re.findall(r"^\S+ AS (\w+)", text)
    }
    assert [name for name, text in stages.items() if "COPY baton" in text] == ["own"]
    assert {name for name, text in stages.items() if "--from=own" in text} == {"cpu", "cuda"}
    assert re.findall(r"^(?:COPY|RUN) .*", stages[target], re.MULTILINE)[-1] == "COPY --from=own /layer /opt/baton"


@pytest.mark.slow
def test_the_install_commands_work_in_a_clean_directory(tmp_path):
    """Without the stage's ENV, so that uv takes the packages from its cache and compiles none."""
    stage = re.search(r" AS tools\n(.*?)\nFROM python AS runtime", DOCKERFILE.read_text(), re.DOTALL)[1]
    sent = re.findall(r"^!(.+)", DOCKERFILE.with_suffix(".dockerignore").read_text(), re.MULTILINE)
    installed, source = tmp_path / "installed", tmp_path / "source"
    path = f"{Path(sys.executable).parent}{os.pathsep}{ENVIRONMENT['PATH']}"
    environment = ENVIRONMENT | {
        "VIRTUAL_ENV": str(installed),
        "BATON_LAYER": str(tmp_path / "layer"),
        "PATH": path,
        "PYTHONPATH": "",
    }
    source.mkdir()
    for instruction, rest in re.findall(r"^(ARG|COPY|RUN) (.+)", stage, re.MULTILINE):
        if instruction == "ARG":
            environment.update([rest.split("=")])
        elif instruction == "RUN":
            run("sh", "-c", rest, cwd=source, env=environment)
        for name in rest.split()[:-1] if instruction == "COPY" and "--from" not in rest else ():
            assert name in sent
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    shutil.rmtree(source)
    assert not (installed / "bin" / "baton").exists()
    assert len(list(tmp_path.glob("layer/lib/*/site-packages/*.dist-info"))) == 1
    shutil.copytree(tmp_path / "layer", installed, dirs_exist_ok=True)
    frozen = run(installed / "bin" / "uv", "pip", "freeze", env=environment).split()
    assert {pin for pin in frozen if "==" in pin and not pin.startswith(("pip=", "uv="))} <= {
        *(ROOT / "constraints.txt").read_text().split()
    }
    assert {f"vllm=={version('vllm')}", f"piper-tts=={version('piper-tts')}"} <= set(frozen)
    assert "node" in run(installed / "bin" / "baton", "--help", cwd=tmp_path, env=environment)
    shutil.rmtree(installed)
