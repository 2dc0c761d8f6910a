"""A real Prometheus, with the compose files' configuration, scrapes the tests' server."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.deployment.tools import CHART, DEPLOY, render, tool
from tests.support.chat import ask, user

pytestmark = pytest.mark.slow

DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
PANELS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
ALERTS = [
    rule for group in yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())["groups"] for rule in group["rules"]
]


def use(server):
    list(ask(server, "bagel", "Hello.", stream=True, max_tokens=2))
    list(server.client.images.generate(prompt="x", size="16x16", stream=True, partial_images=1))
    server.client.audio.speech.create(model="voxtral", voice="alloy", input="Hi.", extra_body={"max_new_tokens": 2})
    too_long = {"model": "bagel", "messages": [user("x")], "max_tokens": 40000}
    assert server.http.post("/v1/chat/completions", json=too_long).json()["error"]["code"] == "context_length_exceeded"


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("prometheus"), (DEPLOY / "monitoring" / "prometheus.yaml").read_text()
    (folder / "config.yaml").write_text(config.replace("15s", "1s").replace("baton:8000", server.url.split("/")[2]))
    (folder / "api-key").write_text("none")
    shutil.copy(CHART / "files" / "alerts.yaml", folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def get(route, **parameters):
        reply = httpx.get(f"http://{address}/api/v1/{route}", params=parameters, trust_env=False)
        assert reply.status_code != 400, reply.text
        return reply.raise_for_status().json()["data"]

    def has_scraped_twice():
        with suppress(httpx.HTTPError):
            return get("query", query='rate(baton_errors_total{model="bagel"}[1m]) and on (job) up == 1')["result"]

    use(server)
    command = [tool("prometheus"), "--config.file=config.yaml", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            server.wait_until(lambda: process.poll() or has_scraped_twice())
            assert process.poll() is None
            use(server)
            server.wait_until(lambda: get("query", query="rate(baton_errors_total[1m]) > 0")["result"])
            yield get
        finally:
            process.kill()


@pytest.mark.parametrize("query", PANELS, ids=range(len(PANELS)))
def test_every_panel_shows_numbers(prometheus, server, query):
    filled = query.replace("$__rate_interval", "10m").replace("$job", "baton").replace("$model", "bagel")
    server.wait_until(lambda: {one["value"][1] for one in prometheus("query", query=filled)["result"]} - {"NaN"}, 20)


def test_every_query_names_only_metrics_and_labels_that_exist(prometheus):
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    queries = " ".join([*PANELS, *variables, *(rule["expr"] for rule in ALERTS)])
    assert set(re.findall(r"baton_\w+", queries)) <= set(prometheus("label/__name__/values"))
    labels = {
        *re.findall(r"(\w+)=~?\"", queries),
        *re.findall(r"\w+", " ".join(re.findall(r"(?:by|on) \((.*?)\)", queries))),
    }
    assert labels <= set(prometheus("labels"))


def test_every_alert_is_evaluated_and_none_is_raised_for_a_stage_that_is_well(prometheus, server):
    def rules():
        return [rule for group in prometheus("rules")["groups"] for rule in group["rules"]]

    server.wait_until(lambda: all(rule["health"] != "unknown" and not rule["alerts"] for rule in rules()))
    assert [(rule["name"], rule["health"]) for rule in rules()] == [(rule["alert"], "ok") for rule in ALERTS]


def test_the_chart_has_the_same_alerts_for_its_own_job_and_the_same_dashboard():
    objects = render("--namespace", "models", monitoring={"enabled": True})
    [group] = objects["PrometheusRule"]["spec"]["groups"]
    assert [rule["expr"].replace("models/demo", "baton") for rule in group["rules"]] == [one["expr"] for one in ALERTS]
    assert all('job="models/demo"' in rule["expr"] for rule in group["rules"])
    assert json.loads(objects["ConfigMap"]["data"]["baton.json"]) == DASHBOARD
