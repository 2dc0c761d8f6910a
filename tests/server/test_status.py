import openai
import pytest


def test_models_are_listed_in_order(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [
        ("chat", 8192),
        ("bagel", 32768),
        ("voxtral", 4096),
        ("mammoth", 4096),
        ("minicpm", 262144),
    ]
    assert server.client.models.retrieve("bagel").owned_by == "baton"


def test_an_unknown_model_is_a_404_that_lists_the_known(server):
    with pytest.raises(openai.NotFoundError, match="chat, bagel") as caught:
        server.client.images.generate(model="some/other", prompt="x")
    assert caught.value.code == "model_not_found"
    assert caught.value.request_id


@pytest.mark.parametrize(
    ("path", "status"),
    [("/health", 200), ("/health/live", 200), ("/health?model=bagel", 200), ("/health?model=x", 404)],
)
def test_health(server, path, status):
    assert server.http.get(path).status_code == status


def test_status_has_each_replica_in_its_own_process(server):
    replicas = server.replicas()
    assert [(row["model"], row["stage"]) for row in replicas] == [
        ("chat", "ar"),
        ("bagel", "ar"),
        ("bagel", "diffusion"),
        ("voxtral", "ar"),
        ("voxtral", "acoustic"),
        ("mammoth", "ar"),
        ("mammoth", "diffusion"),
        ("minicpm", "ar"),
    ]
    assert len({row["pid"] for row in replicas}) == 8
    assert {(row["state"], row["node"]) for row in replicas} == {("ready", "127.0.0.1")}


def test_openapi_describes_the_bodies(server):
    bodies = server.http.get("/openapi.json").json()["paths"]["/v1/images/edits"]["post"]["requestBody"]["content"]
    assert {"prompt", "images", "size", "seed", "n"} <= bodies["multipart/form-data"]["schema"]["properties"].keys()
    assert server.http.get("/docs").status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("GET", "/nowhere", b"", 404),
        ("GET", "/v1/images/edits", b"", 405),
        ("POST", "/v1/images/edits", b'{"prompt": "x"}', 400),
        *(
            ("POST", path, content, 400)
            for path in ("/v1/chat/completions", "/v1/images/generations")
            for content in (b"", b"{", b"[]", b"{}", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}')
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_error_has_openais_body(server, method, path, content, status):
    response = server.http.request(method, path, content=content)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
