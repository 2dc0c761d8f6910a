"""Pipelines that run whole, against diffusers."""

import base64
import json
import shutil
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from baton.errors import BadRequest, StartError
from baton.models.any_pipeline.pipeline import DiffusersPipeline
from baton.models.checkpoint import Checkpoint
from baton.models.family import DrawRequest, Turn
from baton.models.registry import open_family
from baton.models.size import SizeWish
from baton.stages.diffusion.adapters import merge_into_pipeline
from baton.stages.diffusion.config import Adapter
from tests.support.cases import assert_same_image, pixel_errors, png
from tests.support.pipelines import drawn, flux, miniature, sana, sd3, sdxl, with_loras, write_lora

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8))
MASK = Image.fromarray(np.tri(32, 64, dtype=np.uint8) * 255)
STEPS = {"num_inference_steps": 3}


class Loaded:
    def __init__(self, folder, *adapters, dtype=torch.float32, quantization=None):
        self.family, adapt = open_family(Checkpoint(folder)), partial(merge_into_pipeline, adapters)
        self.pipeline = DiffusersPipeline(self.family.checkpoint, torch.device("cpu"), dtype, quantization, adapt)

    def plan(self, *pictures, wish=SizeWish(64, 32), mask=None, **fields):  # noqa: B008
        turns = [Turn("user", [*pictures, "a cat"])]
        return self.family.plan_drawing(DrawRequest(turns, wish, [0], fields, mask=mask, facts=self.pipeline.facts))

    def draw(self, *pictures, **fields):
        plan = self.plan(*pictures, **STEPS, **fields)
        image = self.pipeline.draw(plan.settings, plan.size, 0, lambda: None)
        return base64.b64encode(png((255 * image).round().astype(np.uint8))).decode()


@pytest.mark.parametrize(
    ("build", "side", "stride"), [(sdxl, 64, 8), (flux, 1024, 16), (sd3, 64, 16), (sana, 1024, 32)]
)
def test_it_draws_the_picture_of_diffusers_and_knows_its_sizes(build, side, stride, folder_of):
    loaded, fields = Loaded(folder_of(build)), {"negative_prompt": "blur", "guidance_scale": 3}
    assert_same_image(loaded.draw(**fields), drawn(miniature(build), 0, "64x32", prompt="a cat", **STEPS, **fields))
    assert (loaded.plan(wish=SizeWish()).size, loaded.pipeline.facts.stride) == ((side, side), stride)


@pytest.mark.parametrize("build", [sdxl, flux, sd3])
def test_it_edits_and_inpaints_as_the_pipelines_for_that_do(build, folder_of):
    loaded, asked = Loaded(folder_of(build)), {"prompt": "a cat", "image": PICTURE, "strength": 0.7, **STEPS}
    editor = diffusers.AutoPipelineForImage2Image.from_pipe(miniature(build))
    size = None if build is sdxl else "64x32"
    assert_same_image(loaded.draw(PICTURE, strength=0.7, wish=SizeWish()), drawn(editor, 0, size, **asked))
    painter = diffusers.AutoPipelineForInpainting.from_pipe(miniature(build))
    assert_same_image(
        loaded.draw(PICTURE, strength=0.7, mask=MASK), drawn(painter, 0, "64x32", mask_image=MASK, **asked)
    )


def test_what_a_pipeline_lacks_is_refused_by_name(folder_of):
    loaded = Loaded(folder_of(sdxl))
    for pictures, fields, words in [
        ((), {"strength": 0.5}, "strength"),
        ((), {"true_cfg_scale": 2}, "true_cfg_scale"),
        ((), {"mask": MASK}, "no picture"),
        ((PICTURE,), {"mask": MASK.resize((9, 9))}, "not the shape"),
        ((PICTURE, PICTURE), {}, "one at a time"),
        ((PICTURE,), {"strength": 0.01}, "strength"),
    ]:
        with pytest.raises(BadRequest, match=words):
            loaded.draw(*pictures, **fields)
    with pytest.raises(BadRequest, match="cannot edit"):
        Loaded(folder_of(sana)).plan(PICTURE)


@pytest.mark.parametrize("build", [sdxl, flux])
def test_an_adapter_is_merged_at_its_weight(build, folder_of, tmp_path):
    file = write_lora(miniature(build), tmp_path / "style.safetensors", 1)
    picture = Loaded(folder_of(build), Adapter(source=str(file), weight=2)).draw()
    assert_same_image(picture, drawn(with_loras(build, {file: 2}), 0, "64x32", prompt="a cat", **STEPS))
    assert pixel_errors(picture, drawn(miniature(build), 0, "64x32", prompt="a cat", **STEPS)).mean() > 0.5


@pytest.mark.parametrize("build", [sdxl, flux, sd3, sana])
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_8_bits_give_nearly_the_picture_of_16(build, quantization, folder_of):
    ours, plain = (
        Loaded(folder_of(build), dtype=torch.bfloat16, quantization=one).draw() for one in (quantization, None)
    )
    assert 0 < pixel_errors(ours, plain).mean() < 5


@pytest.fixture
def copy(folder_of, tmp_path):
    return shutil.copytree(folder_of(sdxl), tmp_path / "copy")


def test_a_component_may_have_only_a_variant_and_copies_for_other_programs_are_left_alone(copy, folder_of):
    (copy / "unet/diffusion_pytorch_model.safetensors").rename(copy / "unet/diffusion_pytorch_model.fp16.safetensors")
    for spare in ("whole.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"):
        (copy / spare).write_text("not read")
    assert Loaded(copy).draw() == Loaded(folder_of(sdxl)).draw()


@pytest.mark.parametrize("file", ["unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"])
def test_a_missing_tensor_stops_the_start(copy, file):
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / file).items()}
    lost, _ = tensors.popitem()
    save_file(tensors, copy / file)
    with pytest.raises(StartError, match=f"lacks the tensor {file.split('/')[0]}.{lost}"):
        Loaded(copy)


@pytest.mark.parametrize(
    "change", [{"_class_name": ["own", "Own"]}, {"unet": ["own", "Own"]}, {"unet": ["os", "PathLike"]}]
)
def test_no_code_of_a_checkpoint_runs(copy, change):
    for place in ("own.py", "unet/own.py"):
        (copy / place).write_text(f"open({str(copy / 'ran')!r}, 'w')")
    (copy / "model_index.json").write_text(json.dumps(Checkpoint(copy).pipeline | change))
    with pytest.raises(StartError, match="runs no code"):
        Loaded(copy)
    assert not (copy / "ran").exists()
