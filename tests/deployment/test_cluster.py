"""The chart's cluster on three nodes: a head with the gateways, the `ar` stages, and the second stages."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import openai
import pytest

from tests.deployment.hub import hub
from tests.deployment.pods import Node
from tests.deployment.tools import groups_of, render, serve_config
from tests.support.cases import cases_of, check_together, noise_png
from tests.support.servers import BAGEL, VOXTRAL, Server

pytestmark = pytest.mark.slow

CASES = {"bagel": cases_of("bagel"), "voxtral": [case for case in cases_of("voxtral_tts") if str(case) != "clone"]}
OPERATOR = {"authorization": "Bearer ray-token"}


def chart(hub_url):
    return render(
        config={
            "dtype": "float32",
            "logs": {"format": "json", "level": "info"},
            "models": [{"name": name, "source": f"test/{name}"} for name in CASES],
        },
        gateways=2,
        workerGroups=[
            {"name": "ar", "stages": ["ar"], "cpu": 2, "memory": "8Gi"},
            {"name": "second", "stages": ["diffusion", "voxtral/acoustic"], "cpu": 2, "memory": "8Gi"},
        ],
        apiKey={"value": "sesame"},
        rayToken={"value": "ray-token"},
        env={"HF_ENDPOINT": hub_url},
    )


def passes(probe, node):
    with suppress(httpx.TransportError):
        return httpx.get("http://{}:{port}{path}".format(node.ip, **probe["httpGet"]), trust_env=False).is_success
    return False


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with ExitStack() as stack:
        head = Node(stack, folder, "head")
        nodes = [head, Node(stack, folder, "ar", head, 2), Node(stack, folder, "second", head, 3)]
        stack.enter_context(head.visited())
        objects = chart(stack.enter_context(hub(head.ip, {"test/bagel": BAGEL, "test/voxtral": VOXTRAL})))
        templates = {name: group["template"] for name, group in groups_of(objects["RayService"]).items()}
        containers = {node: templates[node.name]["spec"]["containers"][0] for node in nodes}

        def until(condition):
            deadline = time.monotonic() + 900
            while not condition():
                for node in (node for node in nodes if node.process):
                    assert node.process.poll() is None, node.output
                    assert time.monotonic() < deadline, node.output
                time.sleep(1)

        head.start_pod(templates["head"], objects["Secret"], RAY_ADDRESS="127.0.0.1:6379")
        until(lambda: passes(containers[head]["readinessProbe"], head))
        # As KubeRay does, before any worker is there.
        url, config = f"http://{head.ip}:8265/api/serve/applications/", serve_config(objects["RayService"])
        httpx.put(url, json=config, headers=OPERATOR, timeout=300, trust_env=False).raise_for_status()
        for node in nodes[1:]:
            node.start_pod(templates[node.name], objects["Secret"], FQ_RAY_IP=head.ip, RAY_ADDRESS=f"{head.ip}:6379")

        def is_deployed():
            state = httpx.get(url, headers=OPERATOR, timeout=60, trust_env=False).json()["applications"]["baton"]
            assert state["status"] != "DEPLOY_FAILED", state["message"] + "".join(node.output for node in nodes)
            return state["status"] == "RUNNING"

        until(is_deployed)
        until(lambda: sum(line["message"] in ("bagel is ready", "voxtral is ready") for line in head.logs) == 4)
        server = Server(SimpleNamespace(url=f"http://{head.ip}:8000"), "sesame")
        yield SimpleNamespace(server=server, containers=containers, **{node.name: node for node in nodes})


def test_stages_go_to_their_groups_and_only_those_nodes_fetch_weights(cluster):
    assert {(row["model"], row["stage"]): row["node"] for row in cluster.server.replicas()} == {
        ("bagel", "ar"): cluster.ar.ip,
        ("bagel", "diffusion"): cluster.second.ip,
        ("voxtral", "ar"): cluster.ar.ip,
        ("voxtral", "acoustic"): cluster.second.ip,
    }
    weights = {path.name for folder in (BAGEL, VOXTRAL) for path in folder.glob("*.safetensors")}
    fetched = [{path.name for path in node.home.rglob("*.safetensors")} for node in cluster.containers]
    assert fetched == [set(), weights, weights]


def test_the_probes_pass_and_the_keys_are_needed(cluster):
    for node, container in cluster.containers.items():
        for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
            cluster.server.wait_until(lambda probe=container[kind], node=node: passes(probe, node))
        assert httpx.get(f"http://{node.ip}:8000/v1/models", trust_env=False).status_code == 401
    assert httpx.get(f"http://{cluster.head.ip}:8265/api/serve/applications/", trust_env=False).status_code == 401


@pytest.mark.parametrize("model", CASES)
def test_the_reference_cases(cluster, model):
    check_together(CASES[model], cluster.server.client, model)


def test_kv_crosses_by_tcp(cluster):
    """The picture goes through Ray too, and is far smaller than its KV."""
    before = cluster.second.received_bytes()
    with cluster.server.counting("bagel") as done:
        cluster.server.client.images.edit(prompt="x" * 8000, image=noise_png(1), extra_body={"num_inference_steps": 2})
    assert cluster.second.received_bytes() - before > done["sent_bytes"] > 5_000_000
    assert done["export_calls"] == done["exports"] == 1


def test_one_id_is_in_the_logs_of_every_node(cluster):
    reply = cluster.server.http.post("/v1/audio/speech", json={"input": "Hi.", "voice": "alloy", "max_new_tokens": 2})
    [request_id] = reply.headers.get_list("x-request-id")

    def stages():
        return [line["stage"] for node in cluster.containers for line in node.logs if request_id in line.values()]

    cluster.server.wait_until(lambda: len(stages()) == 3)
    assert stages() == ["gateway", "ar", "acoustic"]


def test_any_gateway_reports_for_all(cluster):
    def counted():
        return cluster.server.metric("baton_requests_total", route="/v1/models", status="200")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: cluster.server.client.models.list(), range(40)))
    cluster.server.wait_until(lambda: sum(counted()) == 40)
    assert [len(counted()) for _ in range(6)] == [2] * 6


def test_any_gateway_gives_the_image_behind_a_link(cluster):
    small = {"model": "bagel", "size": "16x16", "extra_body": {"num_inference_steps": 2}}
    [image] = cluster.server.client.images.generate(prompt="a fox", response_format="url", **small).data
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: cluster.server.http.get(image.url), range(40)))
    assert {(answer.status_code, answer.content[1:4]) for answer in answers} == {(200, b"PNG")}
    counts = cluster.server.metric("baton_requests_total", route="other", status="200")
    assert (len(counts), sum(counts)) == (2, 40)


def test_a_realtime_socket_passes_the_proxy(cluster):
    with cluster.server.client.realtime.connect(model="bagel", websocket_connection_options={"proxy": None}) as call:
        call.response.create(response={"instructions": "Hi", "output_modalities": ["text"], "max_output_tokens": 2})
        done = next(event for event in call if event.type in ("response.done", "error"))
    assert done.response.usage.output_tokens > 0


def test_requests_fail_while_the_link_is_cut_and_succeed_once_it_is_back(cluster):
    drawing = next(case for case in CASES["bagel"] if "image" in case.content["expect"])
    server, cases = cluster.server, [("bagel", drawing), ("voxtral", CASES["voxtral"][0])]
    before = {row["id"] for row in server.replicas()}

    def isolate(state):
        for node in (cluster.ar, cluster.second):
            cluster.head.shell(f"bridge link set dev {node.name}0 isolated {state}")

    def failure(pair):
        try:
            return pair[1].check(server.client.with_options(timeout=120), pair[0])
        except openai.InternalServerError as error:
            return error.status_code, error.code

    isolate("on")
    try:
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(failure, cases)) == [(503, "stage_unreachable")] * 2
        server.wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.client.completions.create(model="bagel", prompt="Chat needs no link.", max_tokens=1).choices
    finally:
        isolate("off")
    server.wait_until(lambda: not any(map(failure, cases)), seconds=240)
    server.wait_until(server.is_idle)
    assert {row["id"] for row in server.replicas()} == before


def test_a_worker_that_is_told_to_stop_finishes_what_it_has_begun(cluster):
    """The engines stand still for a while, but not for so long that they are taken for frozen."""
    server = cluster.server
    engines = [one for one in cluster.ar.main.children(recursive=True) if "EngineCore" in one.name()]
    with ThreadPoolExecutor(1) as pool:
        for engine in engines:
            engine.suspend()
        drawn = pool.submit(server.client.images.generate, prompt="x", n=4, extra_body={"num_inference_steps": 200})
        server.wait_until(lambda: server.replicas("bagel", "diffusion")[0]["running"])
        cluster.second.main.terminate()
        time.sleep(3)
        for engine in engines:
            engine.resume()
        assert len(drawn.result().data) == 4
    assert cluster.second.process.wait(100) == 0
    assert server.http.get("/health").status_code == 503
    assert server.metric("baton_restarts_total") == [0] * 4


def test_no_node_has_tried_to_reach_the_outside(cluster):
    assert [node.sent_outside() for node in cluster.containers] == [set()] * 3
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.sendto(b"", ("203.0.113.1", 9))
    assert cluster.head.sent_outside() == {("203.0.113.1", 9)}
