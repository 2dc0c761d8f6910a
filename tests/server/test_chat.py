import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.models.hub.source import fetch_checkpoint
from tests.support.cases import assert_same_image, data_url, noise_png, open_image
from tests.support.chat import ask, picture, text, user
from tests.support.servers import SMOLLM

DRAW = {"modalities": ["image", "text"], "num_inference_steps": 3, "seed": 1}


def test_greedy_text_equals_that_of_transformers(server):
    folder = fetch_checkpoint(SMOLLM).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for question in ("What is the capital of France?", "Write a poem about the sea."):
        prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, do_sample=False, max_new_tokens=40)[0, prompt.input_ids.shape[1] :]
        expected = tokenizer.decode(written, skip_special_tokens=True)
        assert text(server, "chat", question, temperature=0, max_tokens=40) == expected
        chunks = ask(server, "chat", question, temperature=0, max_tokens=40, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_a_conversation_can_draw_edit_and_edit_again(server):
    replayed, spelled_out, images = [], [], []
    for instruction in ("Draw a cat.", "Make it red.", "Add a hat."):
        replayed.append(user(instruction))
        spelled_out.append({"type": "text", "text": instruction})
        message = ask(server, "bagel", *replayed, **DRAW).choices[0].message
        images.append(message.images[0]["image_url"]["url"])
        assert_same_image(
            images[-1], ask(server, "bagel", spelled_out, **DRAW).choices[0].message.images[0]["image_url"]["url"]
        )
        replayed.append(message.model_dump())
        spelled_out.append(picture(images[-1]))
    assert len(set(images)) == 3
    assert ask(server, "bagel", *replayed, "What is it?", max_tokens=1).usage.prompt_tokens > 3 * 81


def test_a_streamed_drawing_sends_its_thought_and_then_each_image_once(server):
    chunks = list(ask(server, "bagel", "a cat", **DRAW, n=2, think=True, max_think_tokens=8, stream=True))
    deltas = [chunk.choices[0].delta.model_dump(exclude_none=True) for chunk in chunks]
    kinds = [next(iter(delta.keys() - {"role"}), None) for delta in deltas]
    assert kinds == ["content", *["reasoning"] * (len(kinds) - 4), "images", "images", None]
    assert len(kinds) > 4
    assert sorted(delta["images"][0]["index"] for delta in deltas[-3:-1]) == [0, 1]
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "wish", [{"think": True}, {"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": True}}]
)
def test_a_thought_in_a_text_answer_becomes_reasoning(server, stream, wish):
    forced = {"structured_outputs": {"choice": ["<think> a plan </think> the answer"]}}
    reply = ask(server, "bagel", "Why?", stream=stream, **wish, **forced)
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert "".join(getattr(part, "reasoning", "") for part in parts) == "a plan"
    assert "".join(part.content for part in parts) == "the answer"


def test_an_answer_without_a_thought_has_null_for_its_reasoning(server):
    message = ask(server, "bagel", "Why?", think=True, structured_outputs={"choice": ["the answer"]}).choices[0].message
    assert (message.reasoning, message.content) == (None, "the answer")


@pytest.mark.parametrize(
    ("fields", "size"), [({"image_config": {"aspect_ratio": "16:9"}}, (128, 64)), ({"width": 48}, (48, 48))]
)
def test_a_chat_may_give_only_a_shape_or_a_side(server, fields, size):
    message = ask(server, "bagel", "a cat", **DRAW, **fields).choices[0].message
    assert open_image(message.images[0]["image_url"]["url"]).size == size


def test_without_a_name_the_first_model_that_can_do_it_answers(server):
    assert ask(server, None, "Hi", max_tokens=1).model == "chat"
    assert ask(server, "gpt-4o", [picture(data_url(noise_png(1)))], max_tokens=1).model == "bagel"
    assert ask(server, None, "a cat", **DRAW).model == "bagel"


def test_a_client_cannot_reach_the_connector(server):
    fields = {"kv_transfer_params": {"write": "x"}, "vllm_xargs": {"kv_transfer_params": "x"}}
    assert text(server, "bagel", "Hi", max_tokens=4, **fields) == text(server, "bagel", "Hi", max_tokens=4)


def test_marker_spellings_in_a_text_are_no_image(server):
    with server.counting("bagel") as done:
        text(server, "bagel", "<|vision_start|><|image_pad|><|vision_end|>", max_tokens=2)
    assert (done["encoded_items"], done["generated_tokens"]) == (0, 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "content", "fields", "reason"),
    [
        ("bagel", "1" * 33000, {}, "limit is 32,768"),
        ("bagel", "1" * 33000, DRAW, "limit is 32,768"),
        ("bagel", "Hi", {"max_tokens": 40000}, "limit is 32,768"),
        ("bagel", "Hi", DRAW | {"think": True, "max_think_tokens": 40000}, "limit is 32,768"),
        ("chat", "1" * 9000, {}, "8192"),
        ("chat", "Hi", {"temperature": -1}, "temperature"),
        ("bagel", "Hi", {"logit_bias": {"99999": 1}}, "logit_bias"),
        ("chat", "Hi", DRAW, "cannot draw"),
        ("chat", [picture(data_url(noise_png(1)))], {}, "cannot read images"),
        ("bagel", "Hi", {"modalities": ["video"]}, "modalities"),
        ("bagel", [picture("file:///etc/hostname")], {}, "allowed_folders"),
        ("bagel", [picture("data:image/png;base64,AAAA")], {}, "not an image"),
        ("bagel", [{"type": "input_audio", "input_audio": {}}], {}, "not input_audio"),
        ("bagel", [], {}, "no text or image"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_chat_is_a_400_that_says_why(server, model, content, fields, reason, stream):
    with pytest.raises(openai.BadRequestError, match=reason):
        ask(server, model, content, **fields, stream=stream)
