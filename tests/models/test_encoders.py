"""A model that embeds, and one that transcribes through vLLM's own serving code. `baton.serve` starts them."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openai
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

import baton
from baton.errors import StartError
from baton.models.hub.source import fetch_checkpoint
from tests.support.audio import heard, spoken, wav_of, words_of
from tests.support.fuzz import assert_no_fault
from tests.support.servers import ENVIRONMENT, PIPER, Server, check, is_gone

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "The kitten is resting on a rug.", "Interest rates rose again. " * 30, "é"]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """Without its generation_config.json, a Whisper is left to vLLM as any other model that transcribes is."""
    folder = tmp_path_factory.mktemp("other") / "checkpoint"
    shutil.copytree(
        fetch_checkpoint("openai/whisper-tiny").folder, folder, ignore=shutil.ignore_patterns("generation*")
    )
    scratch = Path(tempfile.mkdtemp(dir="/tmp"))
    models = f"minilm={MINILM}", f"other={folder}", PIPER
    with ExitStack() as stack:
        with patch.dict(os.environ, ENVIRONMENT | {"TMPDIR": str(scratch)}, clear=True):
            started = stack.enter_context(baton.serve(*models, dtype="float32", device="cpu", api_key="key"))
        assert started.base_url == f"{started.url}/v1"
        yield Server(started, "key")
        processes = psutil.Process(started.process.pid).children(recursive=True)
    assert all(map(is_gone, processes))
    assert not list(scratch.iterdir())
    scratch.rmdir()


def vectors(server, texts, **fields):
    answer = server.client.embeddings.create(**{"model": "text-embedding-3-small", "input": texts, **fields})
    return np.array([one.embedding for one in answer.data])


def test_embeddings_equal_transformers_alone_and_in_a_batch(encoders):
    folder = fetch_checkpoint(MINILM).folder
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    with torch.no_grad():
        means = torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in TEXTS])
    expected = torch.nn.functional.normalize(means).numpy()
    np.testing.assert_allclose(vectors(encoders, TEXTS), expected, atol=1e-5)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda text: vectors(encoders, text, encoding_format="float")[0], TEXTS))
    np.testing.assert_allclose(alone, expected, atol=1e-5)
    tokens = encoders.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
    np.testing.assert_allclose(vectors(encoders, tokens, model="minilm"), expected[:1], atol=1e-5)
    assert sum(encoders.metric("baton_key_input_tokens_total", model="minilm")) > 2 * 150


def test_the_most_inputs_are_embedded_in_order(encoders):
    many = vectors(encoders, TEXTS[:2] * 1024)
    np.testing.assert_allclose(many, np.tile(many[:2], (1024, 1)), atol=1e-5)


def test_a_long_text_is_refused_unless_it_may_be_cut(encoders):
    with pytest.raises(openai.BadRequestError) as caught:
        vectors(encoders, "word " * 1000)
    assert caught.value.code == "context_length_exceeded"
    assert vectors(encoders, "word " * 1000, extra_body={"truncate_prompt_tokens": -1}).shape == (1, 384)


@pytest.mark.parametrize("texts", ["", [], ["a", ""], ["a"] * 2049, [[9906, 1917]]], ids=lambda texts: str(texts)[:20])
def test_bad_input_is_a_400_that_names_its_field(encoders, texts):
    with pytest.raises(openai.BadRequestError) as caught:
        vectors(encoders, texts)
    assert caught.value.param == "input"


def test_no_odd_value_is_a_fault(encoders):
    odd = [-1, 0, 2**40, "x", True, [], [-1], [2**40], [[]], [[10**6]], ["a", 1], {}]
    names = ("input", "dimensions", "truncate_prompt_tokens", "messages", "padding", "embed_dtype", "priority")
    bodies = [{"model": "minilm", "input": "a", name: value} for name in names for value in odd]
    assert assert_no_fault(encoders, "/v1/embeddings", bodies) == {200, 400}


def test_each_model_has_the_tasks_that_its_engine_tells(encoders):
    assert [model.tasks for model in encoders.client.models.list()] == [["embed"], ["transcribe"], ["speak"]]


def test_any_model_that_vllm_transcribes_with_does_so(encoders):
    said = "Please open the window."
    file = wav_of(np.pad(spoken(encoders, said), (35 * 16000, 0)))
    assert words_of(heard(encoders, file)) == words_of(said)
    [segment] = encoders.client.audio.transcriptions.create(
        model="other", file=file, response_format="verbose_json"
    ).segments
    assert segment.start < 35 < segment.end
    assert "window" in encoders.client.audio.translations.create(model="other", file=file).text
    with pytest.raises(openai.BadRequestError, match="control tokens"):
        encoders.client.audio.transcriptions.create(model="other", file=file, prompt="<|translate|>")


def test_both_kinds_pass_the_check():
    result = check(MINILM, "openai/whisper-tiny")
    assert (result.returncode, result.stdout.count("Every tensor is in place")) == (0, 2), result.stdout + result.stderr


def test_an_encoder_may_have_a_context_longer_than_the_usual_pass(tmp_path):
    shutil.copytree(fetch_checkpoint(MINILM).folder, tmp_path, dirs_exist_ok=True)
    config = AutoConfig.from_pretrained(tmp_path, max_position_embeddings=4096)
    AutoModel.from_config(config).save_pretrained(tmp_path)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 4096, "do_lower_case": false}')
    AutoTokenizer.from_pretrained(tmp_path, model_max_length=4096).save_pretrained(tmp_path)
    with baton.serve(tmp_path, dtype="float32", device="cpu") as started:
        assert vectors(Server(started), "word " * 3000).shape == (1, 384)


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(StartError, match="is not a folder"), baton.serve("/no/such/model"):
        pass
