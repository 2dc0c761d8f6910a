import os
from pathlib import Path

import pytest

from baton.errors import StartError
from baton.launch.settings import load_config
from baton.stages.kinds import written_sections


def test_flags_override_the_environment_which_overrides_the_file(tmp_path, monkeypatch):
    file = tmp_path / "baton.yaml"
    file.write_text("{host: file, port: 1, dtype: float16, models: [{source: a, stages: {ar: {engine: {seed: 3}}}}]}")
    monkeypatch.setenv("BATON_HOST", "environment")
    monkeypatch.setenv("BATON_PORT", "2")
    config = load_config(file, [], ["ar=2"], {"port": 3, "host": None})
    assert (config.dtype, config.host, config.port) == ("float16", "environment", 3)
    ar = written_sections(config.models[0])["ar"]
    assert (ar.replicas, ar.engine) == (2, {"seed": 3})


def test_a_model_is_called_by_its_source_unless_it_is_named():
    models = load_config(None, ["owner/model", "small=./folder"], [], {}).models
    assert [(model.served_name, model.source) for model in models] == [("owner/model",) * 2, ("small", "./folder")]


@pytest.mark.parametrize(
    ("text", "models", "replicas", "reason"),
    [
        ("", ["a", "a"], [], "two models are called 'a'"),
        ("", ["a"], ["vae=2"], "ar, diffusion, acoustic"),
        ("", ["a"], ["ar=0"], "at least 1"),
        ("prot: 1", ["a"], [], "prot: .*did you mean port"),
        ("dtype: int8", ["a"], [], "dtype: Input should be 'auto'"),
        ("models: [{source: a, stages: {ar: {replica: 2}}}]", [], [], "models.0.stages.ar.replica: .*mean replicas"),
        ("models: [{source: a, stages: {difusion: {}}}]", [], [], "models.0.stages.difusion: .*did you mean diffusion"),
        ("models: [{source: a, stages: {ar: {chat: {template: a}}}}]", [], [], "ar.chat.template: .*chat_template"),
        ("models: [{source: a, stages: {ar: {adapters: {a: b}}}}]", [], [], "two models are called 'a'"),
        ("models: [{sorce: a}]", [], [], "models.0.sorce: .*did you mean source"),
        ("limits: {Media-Items: 3}", [], [], "did you mean media_items"),
        ("models: [{source: a, aliases: {a: {}}}]", [], [], "two models are called 'a'"),
        ("models: [{source: a, stages: {ar: {replicas: 3, max_replicas: 2}}}]", [], [], "ar: max_replicas is 2"),
        ("cluster: {groups: {a: {stages: [ar]}, b: {stages: [ar]}}}", ["a"], [], "ar is in both a and b"),
        ("cluster: {groups: {big: {stages: [bagle/ar]}}}", ["bagel"], [], "big has a stage of 'bagle'"),
        ("cluster: {groups: {big: {stages: [vae]}}}", ["a"], [], "cluster.groups.big.stages.0: "),
        ("traces: {endpoint: 'collector:4317'}", ["a"], [], "traces.endpoint: "),
        ("- a", [], [], "keys and values"),
        ("a: [", [], [], "Cannot read"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, models, replicas, reason):
    (tmp_path / "baton.yaml").write_text(text)
    with pytest.raises(StartError, match=reason):
        load_config(tmp_path / "baton.yaml", models, replicas, {})


def test_the_environment_overrides_one_key_of_a_section(tmp_path, monkeypatch):
    (tmp_path / "baton.yaml").write_text("limits: {redirects: 1, media_items: 2}")
    monkeypatch.setenv("BATON_LIMITS__REDIRECTS", "3")
    limits = load_config(tmp_path / "baton.yaml", ["a"], [], {}).limits
    assert (limits.redirects, limits.media_items) == (3, 2)


def test_without_a_model_the_flags_apply_to_the_default_ones():
    models = load_config(None, [], ["diffusion=2"], {"device": "cpu"}).models
    assert [model.served_name for model in models] == ["chat", "shapes", "speech", "whisper"]
    assert written_sections(models[1])["diffusion"].replicas == 2


def test_the_flag_for_replicas_raises_a_maximum_that_is_below_it():
    values = {"models": [{"source": "a", "stages": {"ar": {"max_replicas": 2}, "diffusion": {"max_replicas": 8}}}]}
    stages = written_sections(load_config(values, [], ["ar=3", "diffusion=3", "acoustic=3"], {}).models[0])
    assert [stages[stage].most_replicas for stage in ("ar", "diffusion", "acoustic")] == [3, 8, 3]


def test_the_environments_groups_take_the_place_of_the_files(monkeypatch):
    monkeypatch.setenv("BATON_CLUSTER", '{"groups": {"ar": {"stages": ["ar"]}}}')
    cluster = load_config({"cluster": {"gateways": 2, "groups": {"big": {"stages": ["ar"]}}}}, ["a"], [], {}).cluster
    assert (cluster.gateways, list(cluster.groups)) == (2, ["ar"])


def test_the_flag_for_quantization_overrides_a_models_own_key_and_the_files_general_one_does_not():
    file = {"quantization": "int8", "models": [{"source": "a", "quantization": "fp8"}]}
    plain, flagged = (load_config(file, [], [], {"quantization": flag}) for flag in (None, "int8"))
    assert (plain.models[0].quantization, flagged.models[0].quantization, flagged.quantization) == ("fp8", None, "int8")


def test_a_file_is_read_in_utf_16_or_from_a_pipe_and_a_missing_one_is_refused(tmp_path):
    (tmp_path / "wide.yaml").write_text("port: 1", "utf-16")
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write("port: 2")
    files = (tmp_path / "wide.yaml", Path(f"/dev/fd/{reading}"))
    assert [load_config(file, ["a"], [], {}).port for file in files] == [1, 2]
    with pytest.raises(StartError, match="No such file"):
        load_config(tmp_path / "missing.yaml", ["a"], [], {})
