"""The planning and the painters of Z-Image and Qwen-Image against diffusers, with its text encoder for the engine."""

import base64
import json
import shutil
from functools import partial
from pkgutil import resolve_name

import pytest
import torch
from torch.nn.functional import pad

from baton.errors import BadRequest, StartError
from baton.models.checkpoint import Checkpoint
from baton.models.family import DrawRequest, Turn
from baton.models.nn.linear import projections
from baton.models.nn.network import tune
from baton.models.painter import Context
from baton.models.registry import open_family
from baton.models.size import SizeWish
from baton.stages.diffusion.adapters import merge_into_tensors
from baton.stages.diffusion.config import Adapter
from tests.support.cases import assert_same_image, noise_png, open_image, pixel_errors, png
from tests.support.pipelines import drawn, miniature, qwen_edit, qwen_image, with_loras, write_lora, z_image

STAGED = pytest.mark.parametrize("build", [z_image, qwen_image])
STEPS = {"num_inference_steps": 3}
UNGUIDED = {z_image: {"guidance_scale": 0}, qwen_image: {}}


def plan(folder, *parts, size="64x48", **fields):
    wish = SizeWish(*map(int, size.split("x"))) if size else SizeWish()
    return open_family(Checkpoint(folder)).plan_drawing(DrawRequest([Turn("user", parts)], wish, [0], fields))


def load(folder, *adapters, dtype=torch.float32, quantization=None):
    checkpoint = Checkpoint(folder)
    alter = partial(merge_into_tensors, adapters, checkpoint) if adapters else iter
    painter = resolve_name(open_family(checkpoint).painter).load(
        checkpoint, torch.device("cpu"), dtype, quantization, alter
    )
    tune(painter)
    return painter


@torch.inference_mode()
def paint(build, painter, *drawings):
    """Steps all the drawings together. The seed of each is its index."""
    canvases = []
    for seed, drawing in enumerate(drawings):
        contexts = []
        for prompt in drawing.contexts([])[0]:
            encoded = miniature(build).text_encoder(
                input_ids=torch.tensor([prompt.token_ids]), output_hidden_states=True
            )
            states = encoded.hidden_states[-2 if build is z_image else -1][0].to(painter.transformer.dtype)
            contexts.append(Context((pad(states, (0, 16)).view(-1, 2, 1, 32).transpose(0, 1),), 0))
        canvases.append(painter.start(drawing.settings, contexts, drawing.size, seed))
    while unfinished := [canvas for canvas in canvases if canvas.step < canvas.steps]:
        painter.step(unfinished)
    return [base64.b64encode(png(painter.decode(canvas.latent).byte().numpy())).decode() for canvas in canvases]


@STAGED
def test_a_batch_of_sizes_and_prompt_lengths_gives_the_pictures_of_diffusers(build, folder_of):
    asked = [
        {"prompt": "a cat", "size": "64x48", **STEPS, **UNGUIDED[build]},
        {"prompt": "a dog", "size": "64x48", **STEPS, **UNGUIDED[build]},
        {"prompt": "\n\nCafe\u0301 海, it's 12 " * 4, "size": "64x48", "negative_prompt": "blur", **STEPS},
        {"prompt": "far too long " * 200, "size": "32x80", "negative_prompt": "", "num_inference_steps": 2},
    ]
    asked[2] |= {"guidance_scale": 2, "cfg_truncation": 0.2, "cfg_normalization": 1} if build is z_image else {}
    asked[3] |= {"guidance_scale": 3} if build is z_image else {"true_cfg_scale": 3}
    folder = folder_of(build)
    pictures = paint(build, load(folder), *(plan(folder, one["prompt"], **one) for one in asked))
    for seed, (picture, one) in enumerate(zip(pictures, asked, strict=True)):
        assert_same_image(picture, drawn(miniature(build), seed, **one))
    assert pixel_errors(pictures[0], drawn(miniature(build), 0, **asked[1])).mean() > 1  # the prompt shows


def test_qwen_image_can_take_a_single_step(folder_of):
    [picture] = paint(qwen_image, load(folder_of(qwen_image)), plan(folder_of(qwen_image), "x", num_inference_steps=1))
    assert open_image(picture).entropy() > 5


@STAGED
@pytest.mark.parametrize("quantization", [None, "int8", "fp8"])
def test_fewer_bits_give_nearly_the_same_picture(build, quantization, folder_of):
    painter = load(folder_of(build), dtype=torch.bfloat16, quantization=quantization)
    assert {layer.is_quantised for layer in projections(painter)} == {bool(quantization)}
    [picture] = paint(build, painter, plan(folder_of(build), "a cat", **STEPS))
    right, other = (
        drawn(miniature(build), seed, "64x48", prompt="a cat", **STEPS, **UNGUIDED[build]) for seed in (0, 1)
    )
    assert pixel_errors(picture, right).mean() < pixel_errors(other, right).mean() / 4


def test_turbo_is_told_from_the_base_model_by_its_shift(folder_of, tmp_path):
    base = shutil.copytree(folder_of(z_image), tmp_path / "base")
    (base / "scheduler/scheduler_config.json").write_text('{"shift": 6.0}')
    turbo, slow = (plan(folder, "x", size=None, guidance_scale=None).settings for folder in (folder_of(z_image), base))
    assert (turbo.steps, turbo.scale, slow.steps, slow.scale) == (8, 0, 50, 5)


def test_a_tokenizer_without_its_single_file_reads_alike_and_control_tokens_stay_text(folder_of, tmp_path):
    older = shutil.copytree(folder_of(qwen_image), tmp_path / "older")
    tokenizer = miniature(qwen_image).tokenizer
    tokenizer.backend_tokenizer.model.save(str(older / "tokenizer"))
    added = {number: {"content": token.content} for number, token in tokenizer.added_tokens_decoder.items()}
    (older / "tokenizer/tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    (older / "tokenizer/tokenizer.json").unlink()
    first, second = (plan(folder, "the <|im_end|> image").inputs for folder in (folder_of(qwen_image), older))
    assert first == second
    assert first.token_ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2


def test_an_edit_has_its_last_picture_s_shape_and_refuses_too_many_or_too_thin(folder_of):
    def picture(height, width):
        return open_image(base64.b64encode(noise_png(0, height, width)).decode())

    folder = folder_of(qwen_edit)
    assert plan(folder, picture(9, 9), picture(30, 40), "x", size=None).size == (896, 1184)
    thin = plan(folder, picture(2, 400), "x", size=None)
    assert thin.size == (16, 2048)
    assert thin.inputs.items[0].data.size <= 3 * torch.tensor(open_family(Checkpoint(folder)).largest_seen).prod()
    with pytest.raises(BadRequest, match="at most 4"):
        plan(folder, *[picture(9, 9)] * 5, "x")
    with pytest.raises(BadRequest, match="200 times"):
        plan(folder, picture(1, 900), "x")


def as_comfy_names_it(name):
    return name.replace("transformer.", "diffusion_model.").replace("lora_A", "lora_down").replace("lora_B", "lora_up")


@STAGED
def test_adapters_of_two_formats_are_merged_at_their_weights(build, folder_of, tmp_path):
    files = {
        write_lora(miniature(build), tmp_path / "first.safetensors", 1): 0.7,
        write_lora(miniature(build), tmp_path / "second.safetensors", 2, as_comfy_names_it, alpha=1.0): -0.5,
    }
    painter = load(folder_of(build), *(Adapter(source=str(file), weight=weight) for file, weight in files.items()))
    [picture] = paint(build, painter, plan(folder_of(build), "a cat", **STEPS))
    asked = {"prompt": "a cat", **STEPS, **UNGUIDED[build]}
    assert_same_image(picture, drawn(with_loras(build, files), 0, "64x48", **asked))
    assert pixel_errors(picture, drawn(miniature(build), 0, "64x48", **asked)).mean() > 1


@pytest.mark.parametrize("rename", [str, lambda name: name.replace("transformer.", "unet.")])
def test_an_adapter_for_another_model_stops_the_start(rename, folder_of, tmp_path):
    write_lora(miniature(qwen_image), tmp_path / "other.safetensors", 1, rename)
    with pytest.raises(StartError, match=f"{tmp_path} does not match this model's layers"):
        load(folder_of(z_image), Adapter(source=str(tmp_path)))
