import json
import os
import re
import shutil
import sys
from importlib.metadata import version

import certifi
import jsonschema
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.serve.schema import ServeDeploySchema

from baton.cluster.deployments import bind_stages
from baton.config import Config
from baton.launch.models import find_models
from baton.placement.machine import Machine
from baton.placement.plan import on_cluster, on_machine
from baton.stages.memory import GB
from tests.deployment.api_server import answering, holding
from tests.deployment.tools import CHART, DEPLOY, ROOT, groups_of, render, render_all, run, serve_config, tool

EXAMPLES = {"default": CHART / "values.yaml"} | {path.stem: path for path in sorted(CHART.glob("examples/*.yaml"))}
CLUSTERS = [name for name in EXAMPLES if name != "single"]
GROUP = yaml.safe_load(EXAMPLES["default"].read_text())["workerGroups"][0]
KUBERAY = ROOT.parent / "shared" / "kuberay" / "rayservice-v1.schema.json"
EVERYTHING = {
    "apiKey": {"value": "key", "secret": ""},
    "hubToken": {"secret": "mine"},
    "rayToken": {"value": "token"},
    "imagePullSecrets": [{"name": "registry"}],
    "cache": {"hostPath": "/models"},
    "rdma": {"enabled": True, "networks": "fabric"},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "env": {"UCX_TLS": "rc"},
    "volumes": [{"name": "own", "emptyDir": {}}],
    "volumeMounts": [{"name": "own", "mountPath": "/own"}],
    "podAnnotations": {"team": "models"},
    "serviceAccountName": "baton",
    "redis": {"address": "redis:6379", "passwordSecret": "redis"},
}


def example(name, **values):
    return render("--values", EXAMPLES[name], **values)


def config_of(objects):
    if "RayService" in objects:
        return serve_config(objects["RayService"])["applications"][0]["args"]
    return yaml.safe_load(objects["ConfigMap"]["data"]["baton.yaml"])


def with_checkpoints(values, published, name):
    models = [model | {"source": str(published[name].folder)} for model in values["models"]]
    return Config(**values | {"models": models})


def closed(schema):
    """Kubernetes would drop a misspelt field without a word."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return inner | (
        {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_chart_passes_the_linter_and_holds_a_configuration_of_ours(name):
    run(tool("helm"), "lint", "--strict", CHART, "--values", EXAMPLES[name])
    assert bool(Config(**config_of(example(name))).models) == (name != "default")


@pytest.mark.parametrize("name", CLUSTERS)
@pytest.mark.parametrize("more", [{}, EVERYTHING], ids=["as it is", "with every option"])
def test_the_service_is_valid_for_kuberay(name, more):
    if not KUBERAY.exists():
        pytest.skip("needs KubeRay's schema")
    jsonschema.Draft7Validator(closed(json.loads(KUBERAY.read_text()))).validate(example(name, **more)["RayService"])


@pytest.mark.parametrize("name", CLUSTERS)
def test_the_service_is_valid_for_ray(name):
    service = example(name)["RayService"]
    [application] = ServeDeploySchema.model_validate(serve_config(service), extra="forbid").applications
    assert application.import_path == "baton.app:build"
    assert service["spec"]["rayClusterConfig"]["rayVersion"] == version("ray")


@pytest.mark.parametrize("name", ["bagel", "mammoth", "voxtral", "minicpm"])
def test_the_autoscaler_finds_pods_for_the_most_replicas_of_the_published_model(name, published, tmp_path):
    objects = example(name)
    config, cluster = with_checkpoints(config_of(objects), published, name), objects["RayService"]["spec"]
    described = {"metadata": {"name": "demo", "namespace": "default"}, "spec": cluster["rayClusterConfig"]}
    kinds = _derive_autoscaling_config_from_ray_cr(described)["available_node_types"]
    [model] = on_cluster(find_models(config, tmp_path, None), config, pytest.fail, pytest.fail)
    bound, gpus = bind_stages(model.stages, config), dict.fromkeys(kinds, 0)
    for stage in model.stages:
        needs = bound[stage.spec.stage]._bound_deployment.ray_actor_options
        [kind] = [kind for kind in kinds if needs["resources"].keys() <= kinds[kind]["resources"].keys()]
        assert 0 < needs["num_gpus"] <= kinds[kind]["resources"]["GPU"]
        gpus[kind] += needs["num_gpus"] * stage.spec.section.most_replicas
    for kind, used in gpus.items():
        assert used <= kinds[kind]["max_workers"] * kinds[kind]["resources"].get("GPU", 0)


def test_the_single_pod_has_room_for_its_model_and_needs_no_kuberay(published, tmp_path):
    objects, machine = example("single"), Machine((), 12, 96 * GB, False).with_gpus("1x80")
    config = with_checkpoints(config_of(objects), published, "bagel")
    [model] = on_machine(find_models(config, tmp_path, None), config, machine, pytest.fail)
    assert [stage.spec.device for stage in model.stages] == ["cuda", "cuda"]
    assert objects.keys() == {"ConfigMap", "Deployment", "Service", "Secret", "PersistentVolumeClaim", "NetworkPolicy"}
    labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"].items() <= labels.items()


@pytest.mark.parametrize("name", ["bagel", "mammoth", "voxtral", "minicpm"])
def test_the_file_of_one_machine_goes_in_unchanged(name):
    file = DEPLOY / f"{name}.yaml"
    assert (
        Config(**config_of(render("--set-file", f"config={file}"))).models
        == Config(**yaml.safe_load(file.read_text())).models
    )


def test_without_a_key_the_chart_makes_one_unless_it_is_told_not_to():
    first, second = (render()["Secret"]["data"]["api-key"] for _ in range(2))
    assert len(first) == 64
    assert first != second
    assert "BATON_API_KEY" in str(render()["RayService"])
    without = render(noAuth=True)
    assert "Secret" not in without
    assert "BATON_API_KEY" not in str(without)
    assert "no_auth: true" in without["RayService"]["spec"]["serveConfigV2"]


def test_an_upgrade_keeps_the_key_that_the_chart_has_made():
    values = {"mode": "single", "networkPolicy": {"enabled": False}}
    installed = render(**values)["Secret"]
    with holding(installed) as url:
        cluster = ["--dry-run=server", "--kube-apiserver", url, "--kubeconfig", os.devnull, "--namespace", "default"]
        upgraded = render(*cluster, "--is-upgrade", "--disable-openapi-validation", **values)["Secret"]
    assert upgraded["data"] == installed["data"]


def test_secrets_reach_every_pod_and_are_written_nowhere_else():
    objects = example("bagel", apiKey={"value": "sesame", "secret": ""}, hubToken={"secret": "mine"})
    for group in groups_of(objects["RayService"]).values():
        entries = group["template"]["spec"]["containers"][0]["env"]
        sources = [entry["valueFrom"]["secretKeyRef"] for entry in entries if "secretKeyRef" in entry["valueFrom"]]
        assert sources == [{"name": "demo-secrets", "key": "api-key"}, {"name": "mine", "key": "hub-token"}]
    assert objects.pop("Secret")["data"] == {"api-key": "c2VzYW1l"}
    assert not re.search("sesame|c2VzYW1l", json.dumps(objects))


@pytest.mark.parametrize(
    "change",
    [
        {"config": {"dtype": "float32"}},
        {"apiKey": {"value": "new"}},
        {"head": {"tolerations": [{"key": "pool", "operator": "Exists"}]}},
        {"workerGroups": [GROUP | {"tolerations": [{"key": "pool", "operator": "Exists"}]}]},
    ],
)
def test_a_change_that_kuberay_would_ignore_or_apply_in_place_gets_new_pods(change):
    old, new = (render(**{"apiKey": {"value": "old"}} | values)["RayService"] for values in ({}, change))
    assert as_kuberay_compares(old) != as_kuberay_compares(new)


def as_kuberay_compares(service):
    for group in groups_of(service).values():
        group["template"]["spec"].pop("tolerations", None)
        for key in ("replicas", "minReplicas", "maxReplicas"):
            group.pop(key, None)
    return service["spec"]["rayClusterConfig"]


def test_new_pod_counts_start_no_cluster_and_reach_the_running_one(tmp_path):
    old, new = (render(workerGroups=[GROUP | more], noAuth=True) for more in ({}, {"minPods": 2, "maxPods": 9}))
    path, patches = "/apis/ray.io/v1/namespaces/models/rayclusters", {}
    running = {"metadata": {"name": "demo-x"}, "spec": old["RayService"]["spec"]["rayClusterConfig"]}
    (tmp_path / "namespace").write_text("models")
    (tmp_path / "token").write_text("token")
    shutil.copy(certifi.where(), tmp_path / "ca.crt")
    _, flag, script, _, _, *arguments = new["Job"]["spec"]["template"]["spec"]["containers"][0]["command"]
    with answering({path: {"items": [running]}}, patches) as url:
        run(sys.executable, flag, script, url, tmp_path, *arguments)
    changed = {one["path"].removeprefix("/spec/workerGroupSpecs/0/"): one["value"] for one in patches[f"{path}/demo-x"]}
    assert changed == {"replicas": 2, "minReplicas": 2, "maxReplicas": 9}
    assert as_kuberay_compares(old["RayService"]) == as_kuberay_compares(new["RayService"])


@pytest.mark.parametrize(("more", "head"), [({}, {"demo-head": 1}), ({"redis": {"address": "redis:6379"}}, {})])
def test_a_drain_takes_one_pod_of_a_group_at_a_time_and_the_head_only_with_redis(more, head):
    budgets = [one for one in render_all("--values", EXAMPLES["bagel"], **more) if one["kind"] == "PodDisruptionBudget"]
    fewest = {one["metadata"]["name"]: one["spec"]["minAvailable"] for one in budgets}
    assert fewest == head | {"demo-group-gateway": 1, "demo-group-diffusion": 1}


def test_the_head_is_given_the_password_of_redis():
    service = render(redis=EVERYTHING["redis"])["RayService"]
    assert service["spec"]["rayClusterConfig"]["gcsFaultToleranceOptions"]["redisAddress"] == "redis:6379"
    command = groups_of(service)["head"]["template"]["spec"]["containers"][0]["command"]
    assert "--redis-password=$(REDIS_PASSWORD)" in command


def test_the_way_in_assumes_no_controller():
    objects = example("bagel", ingress={"enabled": True, "host": "a.test"})
    assert objects["HTTPRoute"]["spec"]["rules"][0]["backendRefs"] == [{"name": "demo-serve-svc", "port": 8000}]
    assert "nginx" not in json.dumps(objects["Ingress"])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"gateway": 2}, "'gateway' not allowed"),
        (
            {"workerGroups": [{"name": "a", "stages": ["decoder"], "cpu": 1, "memory": "1Gi"}]},
            "'decoder' does not match",
        ),
        ({"workerGroups": [{"name": "a", "stages": ["ar"], "cpu": 1, "memory": "1Gi"}] * 2}, "Two worker groups"),
        ({"config": {"api_key": "sesame"}}, "Use apiKey"),
        ({"apiKey": {"value": "a", "secret": "b"}}, "beside the secret b"),
        ({"cache": {"size": "1Gi"}}, "cache.storageClass must name"),
        ({"ingress": {"enabled": True}}, "ingress.host must name"),
    ],
)
def test_a_wrong_value_is_named(values, cause):
    with pytest.raises(AssertionError, match=cause):
        render(**values)
