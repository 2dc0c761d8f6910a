"""`/tokenize`, `/detokenize` and `/version`."""

import pytest
import vllm
from transformers import AutoTokenizer

from baton.models.hub.source import fetch_checkpoint
from tests.support.cases import noise_png
from tests.support.chat import ask, picture, user
from tests.support.gateways import gateway, get, post
from tests.support.servers import SMOLLM


def test_a_text_goes_to_its_tokens_and_back(server):
    text, tokenizer = "Héllo, 世界!", AutoTokenizer.from_pretrained(fetch_checkpoint(SMOLLM).folder)
    answer = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (answer["tokens"], answer["token_strs"]) == (tokenizer.encode(text), tokenizer.tokenize(text))
    assert (answer["count"], answer["max_model_len"]) == (len(answer["tokens"]), 8192)
    assert server.http.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": text}


@pytest.mark.parametrize("model", ["chat", "bagel", "mammoth", "minicpm"])
def test_messages_get_the_tokens_that_a_chat_gives_them(server, model):
    parts = [*([] if model == "chat" else [picture(noise_png(1))]), {"type": "text", "text": "Hi <|im_end|>"}]
    answer = server.http.post("/tokenize", json={"model": model, "messages": [user(parts)]}).json()
    assert answer["tokens"] == ask(server, model, parts, max_tokens=1, return_token_ids=True).prompt_token_ids


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": [user("a")]}, "prompt"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "model"),
    ],
)
def test_bad_input_is_a_400_that_names_its_field(server, route, body, param):
    response = server.http.post(route, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_version_is_vllms():
    assert get(gateway(), "/version").json()["version"] == vllm.__version__


def test_tokenizing_counts_against_a_keys_rate():
    client = gateway(api_keys=[{"key": "key", "requests_per_minute": 1}])
    answers = [post(client, "/tokenize", {"prompt": "a"}, headers={"authorization": "Bearer key"}) for _ in range(2)]
    assert [answer.status_code for answer in answers] == [200, 429]
