"""What the configuration file can change. The tests share one server."""

import base64
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
import torch
import yaml
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.models.hub.source import fetch_checkpoint
from tests.support.cases import cases_of, check_together, noise_png, open_image
from tests.support.chat import ask, picture, text, user
from tests.support.collector import collecting
from tests.support.servers import BAGEL, MINICPM, SMOLLM, is_gone, running

pytestmark = pytest.mark.slow

RANK, ALPHA = 24, 48
OUTPUTS = {"self_attn.q_proj": 576, "self_attn.v_proj": 192, "mlp.up_proj": 1536}
LITTLE_ROOM = {"max_num_batched_tokens": 48, "max_num_seqs": 8, "max_model_len": 1280, "num_gpu_blocks_override": 30}
# SmolLM2 has not learnt to call tools, but follows examples.
WITH_TOOLS = (
    "{% if tools %}{% for city in ['Oslo', 'Lima', 'Cairo'] %}"
    "<|im_start|>user\nWeather in {{ city }}?<|im_end|>\n<|im_start|>assistant\n"
    '<tool_call>{"name": "{{ tools[0].function.name }}", "arguments": {"city": "{{ city }}"}}</tool_call><|im_end|>\n'
    "{% endfor %}{% for message in messages %}<|im_start|>user\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% else %}USUAL{% endif %}"
)


def adapter_weights():
    generator = torch.Generator().manual_seed(0)
    return {
        f"model.layers.{layer}.{name}": [
            0.03 * torch.randn(shape, generator=generator) for shape in ((RANK, 576), (rows, RANK))
        ]
        for layer in range(30)
        for name, rows in OUTPUTS.items()
    }


def write_adapter(folder):
    folder.mkdir()
    targets = [name.partition(".")[2] for name in OUTPUTS]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {
        f"base_model.model.{name}.lora_{half}.weight": weight
        for name, pair in adapter_weights().items()
        for half, weight in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("configured")


@pytest.fixture(scope="module")
def collector():
    with collecting() as started:
        yield started


@pytest.fixture(scope="module")
def configured(folder, collector):
    stages = {
        ("chat", SMOLLM): {
            "adapters": {"tuned": write_adapter(folder / "adapter")},
            "engine": {"max_model_len": 512, "structured_outputs_config": {"disable_any_whitespace": False}},
            "chat": {
                "enable_prompt_tokens_details": True,
                "chat_template": WITH_TOOLS.replace("USUAL", fetch_checkpoint(SMOLLM).chat_template),
            },
        },
        ("minicpm", str(MINICPM)): {"engine": LITTLE_ROOM | {"enable_mm_embeds": True}},
    }
    models = [{"name": name, "source": source, "stages": {"ar": ar}} for (name, source), ar in stages.items()]
    sketch = {"modalities": ["image"], "size": "32x16", "extra_params": {"num_inference_steps": 2}}
    models.append({"name": "bagel", "source": str(BAGEL), "options": {"editing": False}, "aliases": {"sketch": sketch}})
    scaling = {"max_replicas": 2, "target_load": 5, "grow_seconds": 3, "shrink_seconds": 3}
    models[-1]["stages"] = {"ar": scaling, "diffusion": scaling | {"forecasting": False}}
    telemetry = {"logs": {"format": "json", "level": "info"}, "traces": {"endpoint": collector.url}}
    media = {"allowed_networks": ["127.0.0.1"], "allowed_folders": [str(folder)]}
    (folder / "baton.yaml").write_text(yaml.safe_dump({"models": models, "media": media, **telemetry}))
    with running("--config", folder / "baton.yaml") as server:
        yield server


def test_minicpm_gives_the_same_with_a_small_prefill_budget_and_cache(configured):
    with configured.counting("minicpm") as done:
        check_together(cases_of("minicpm_v"), configured.client, "minicpm")
    assert done["preemptions"] > 0


def test_an_adapter_changes_the_answer_as_merging_it_does(configured):
    source, question = fetch_checkpoint(SMOLLM).folder, "Write a poem about the sea."
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")

    def greedy():
        written = model.generate(**prompt, do_sample=False, max_new_tokens=24)[0, prompt.input_ids.shape[1] :]
        return tokenizer.decode(written, skip_special_tokens=True)

    expected = {"chat": greedy()}
    for name, (down, up) in adapter_weights().items():
        model.get_submodule(name).weight.data += ALPHA / RANK * up @ down
    expected["tuned"] = greedy()
    assert expected["chat"] != expected["tuned"]
    streams = {name: ask(configured, name, question, temperature=0, max_tokens=24, stream=True) for name in expected}
    for name, chunks in streams.items():
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[name]
    assert ask(configured, "tuned", question, max_tokens=1).model == "tuned"
    assert [model.id for model in configured.client.models.list()] == ["chat", "tuned", "minicpm", "bagel", "sketch"]


def test_cached_tokens_can_be_reported(configured):
    usages = [ask(configured, "chat", "Count. " * 20, max_tokens=1).usage for _ in range(2)]
    assert usages[1].prompt_tokens_details.cached_tokens > usages[1].prompt_tokens - 17


def test_processor_options_that_no_family_vouches_for_are_refused(configured):
    with pytest.raises(openai.BadRequestError, match=r"stages\.ar\.chat\.trust_request_mm_kwargs"):
        ask(configured, "chat", "Hi", mm_processor_kwargs={"do_image_splitting": True})


def test_bagel_without_editing_does_all_else_the_same(configured):
    edits = [case for case in cases_of("bagel") if str(case).startswith("edit")]
    check_together([case for case in cases_of("bagel") if case not in edits], configured.client, "bagel")
    for case in edits:
        with pytest.raises(openai.BadRequestError, match="cannot edit"):
            case.check(configured.client, "bagel")


def test_without_forecasting_every_quality_is_exact(configured):
    low, high = (
        configured.client.images.generate(prompt="a", size="16x16", quality=quality, extra_body={"seed": 1})
        for quality in ("low", "high")
    )
    assert (low.quality, low.data) == ("high", high.data)


def test_an_alias_has_defaults_that_a_request_can_override(configured):
    def size(**fields):
        return open_image(
            ask(configured, "sketch", "a cat", **fields).choices[0].message.images[0]["image_url"]["url"]
        ).size

    assert (size(), size(size="16x48")) == ((32, 16), (16, 48))
    assert ask(configured, "sketch", "a cat", modalities=["text"], max_tokens=2).usage.completion_tokens == 2


def test_precomputed_embeddings_take_the_place_of_a_picture(configured):
    def encoded(tensor):
        torch.save(tensor, buffer := io.BytesIO())
        return base64.b64encode(buffer.getvalue()).decode()

    def answer(seed, count=64):
        rows = torch.randn(1, count, 128, generator=torch.Generator().manual_seed(seed))
        parts = {"image_embeds": encoded(rows), "image_sizes": encoded(torch.tensor([448, 448]))}
        return text(
            configured, "minicpm", [{"type": "image_embeds", "image_embeds": parts}], temperature=0, max_tokens=8
        )

    with pytest.raises(openai.BadRequestError, match="needs 64 rows of 128"):
        answer(1, count=63)
    assert answer(1) == answer(1) != answer(2)


def test_a_picture_is_fetched_from_where_the_configuration_allows(configured, folder):
    (folder / "a.png").write_bytes(noise_png(3))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        sources = (noise_png(3), f"http://127.0.0.1:{web.server_port}/a.png", (folder / "a.png").as_uri(), noise_png(4))
        answers = [text(configured, "minicpm", [picture(one)], temperature=0, max_tokens=8) for one in sources]
        web.shutdown()
    assert answers[0] == answers[1] == answers[2] != answers[3]


def test_one_id_and_one_trace_run_through_every_stage(configured, collector):
    trace, parent = "ab" * 16, "cd" * 8
    headers = {"x-request-id": "order-66", "traceparent": f"00-{trace}-{parent}-01"}
    body = {"prompt": "a secret", "num_inference_steps": 2, "think": True, "max_think_tokens": 2}
    assert (
        configured.http.post("/v1/images/generations", json=body, headers=headers).headers["x-request-id"] == "order-66"
    )

    def spans():
        return {span.span_id.hex(): span for span in list(collector.spans) if span.trace_id.hex() == trace}

    configured.wait_until(lambda: len(spans()) == 5)
    names = {parent: "client"} | {key: span.name for key, span in spans().items()}
    assert {span.name: names[span.parent_span_id.hex()] for span in spans().values()} == {
        "/v1/images/generations": "client",
        "ar generate": "/v1/images/generations",
        "diffusion draw": "/v1/images/generations",
        "ar export": "diffusion draw",
        "transfer": "ar export",
    }
    lines = [json.loads(line) for line in configured.process.lines if "order-66" in line]
    assert sorted((line["stage"], line["message"], line["trace_id"]) for line in lines) == [
        ("ar", "export", trace),
        ("ar", "generate", trace),
        ("diffusion", "draw", trace),
        ("gateway", "/v1/images/generations", trace),
    ]
    assert "a secret" not in str([configured.process.lines, spans()])


def test_under_a_burst_only_the_busy_stage_grows_and_it_drains_before_it_shrinks(configured):
    """Three clients are few enough for one replica, and keep both at work until one has gone."""
    wanted, sizes = {"clients": 12}, []

    def keep_drawing(index):
        while index < wanted["clients"]:
            configured.client.images.generate(prompt="x", size="64x64", extra_body={"num_inference_steps": 100})

    def has_replicas(count):
        sizes.append(configured.metric("baton_replicas", model="bagel"))
        return sizes[-1][1] == count

    with ThreadPoolExecutor(12) as pool:
        clients = pool.map(keep_drawing, range(12))
        try:
            configured.wait_until(lambda: has_replicas(2), seconds=300)
            processes = configured.processes("bagel", "diffusion")
            configured.wait_until(lambda: all(row["running"] for row in configured.replicas("bagel", "diffusion")))
            wanted["clients"] = 3
            configured.wait_until(lambda: has_replicas(1) and any(map(is_gone, processes)), seconds=300)
        finally:
            wanted["clients"] = 0
        list(clients)
    assert max(ar for ar, _ in sizes) == 1
    assert set(configured.metric("baton_retries_total")) == {0}
    assert configured.metric("baton_restarts_total", model="bagel") == [0, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_whose_template_shows_tools_calls_one_by_itself(configured, stream):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    request = {
        "model": "chat",
        "messages": [user("Weather in Paris?")],
        "tools": tools,
        "temperature": 0,
        "max_tokens": 60,
    }
    if stream:
        with configured.client.chat.completions.stream(**request) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = configured.client.chat.completions.create(**request).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
    assert choice.finish_reason == "tool_calls"
