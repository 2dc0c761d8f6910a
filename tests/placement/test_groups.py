"""What the published models ask of a cluster that is known only from its description."""

import pytest

from baton.cluster.deployments import bind_stages
from baton.config import Config
from baton.errors import StartError
from baton.launch.models import find_models
from baton.placement.plan import on_cluster
from baton.stages.memory import GB


@pytest.fixture
def asked(published, tmp_path):
    def ask(groups, *names, check=True, **model):
        models = [{"name": name, "source": str(published[name].folder), **model} for name in names]
        config = Config(models=models, cluster={"groups": groups}, check=check)
        planned = on_cluster(find_models(config, tmp_path, None), config, pytest.fail, print)
        return {
            f"{one.name}/{stage}": bound._bound_deployment
            for one in planned
            for stage, bound in bind_stages(one.stages, config).items()
        }

    return ask


def needs(deployments, name):
    return {stage: one.ray_actor_options.get(name) for stage, one in deployments.items()}


def test_a_codec_shares_its_engines_gpu_and_cannot_crowd_it_out(asked):
    deployments = asked({"speech": {"stages": ["ar", "acoustic"], "gpus": "1x24"}}, "voxtral")
    engine, codec = needs(deployments, "num_gpus").values()
    assert 0.98 <= engine + codec <= 1
    assert codec < 0.25
    assert [one._replica_config.max_replicas_per_node for one in deployments.values()] == [1, 1]


@pytest.mark.parametrize("gpus", ["1x48", "2x80"])
def test_stages_have_gpus_of_their_own_if_a_node_has_them_or_one_cannot_hold_both(asked, gpus):
    deployments = asked({"all": {"stages": ["ar", "diffusion"], "gpus": gpus}}, "bagel")
    assert list(needs(deployments, "num_gpus").values()) == [1, 1]


def test_a_models_own_entry_wins_and_a_stage_on_the_cpu_asks_for_memory(asked):
    groups = {
        "big": {"stages": ["ar", "diffusion", "acoustic"], "gpus": "2x80"},
        "cpu": {"stages": ["voxtral/acoustic"]},
    }
    deployments = asked(groups, "voxtral", stages={"ar": {"gpus": [7]}})
    assert [list(one) for one in needs(deployments, "resources").values()] == [["baton-big"], ["baton-cpu"]]
    assert needs(deployments, "num_gpus") == {"voxtral/ar": 1, "voxtral/acoustic": None}
    assert GB < needs(deployments, "memory")["voxtral/acoustic"] < 8 * GB


def test_no_node_reports_usage_whoever_started_it(asked):
    [runtime] = needs(asked({"all": {"stages": ["ar"]}}, "minicpm"), "runtime_env").values()
    assert runtime["env_vars"]["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize(
    ("group", "engine", "cause"),
    [
        ({"stages": ["ar"], "gpus": "1x80"}, {}, "bagel: No group of the cluster has the diffusion stage"),
        ({"stages": ["ar", "diffusion"], "gpus": "4x24"}, {}, "the ar stage does not fit"),
        ({"stages": ["ar", "diffusion"], "gpus": "1x80"}, {"tensor_parallel_size": 2}, "needs 2 GPUs, and may use 1"),
        ({"stages": ["ar", "diffusion"], "gpus": "H1000"}, {}, "gpus H1000: expected COUNTxGB"),
    ],
)
def test_what_cannot_be_placed_is_named(asked, group, engine, cause):
    with pytest.raises(StartError, match=cause):
        asked({"all": group}, "bagel", stages={"ar": {"engine": engine}})


def test_without_the_check_a_model_is_tried_on_gpus_that_seem_too_small(asked):
    deployments = asked({"all": {"stages": ["ar", "diffusion"], "gpus": "1x32"}}, "bagel", check=False)
    assert list(needs(deployments, "num_gpus").values()) == [1, 1]


@pytest.mark.parametrize(("address", "passed"), [("auto", "secret"), (None, None)])
def test_only_a_command_of_the_users_passes_its_hub_token_to_the_nodes(asked, monkeypatch, address, passed):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("BATON_ADDRESS", address or "")
    [runtime] = needs(asked({"all": {"stages": ["ar"]}}, "minicpm"), "runtime_env").values()
    assert runtime["env_vars"].get("HF_TOKEN") == passed
