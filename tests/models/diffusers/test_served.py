"""The image models in diffusers' layout, through a real server, against diffusers."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import openai
import pytest
from PIL import Image

from tests.support.cases import assert_same_image, noise_png, pixel_errors, png
from tests.support.pipelines import drawn, miniature, qwen_edit, qwen_image, sdxl, with_loras, write_lora, z_image
from tests.support.servers import leaving, running, write_config

pytestmark = pytest.mark.slow

STEPS = {"num_inference_steps": 3}


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return write_lora(miniature(qwen_image), tmp_path_factory.mktemp("lora") / "style.safetensors", 1)


@pytest.fixture(scope="module")
def drawing(folder_of, lora, tmp_path_factory):
    models = [{"name": one.__name__, "source": str(folder_of(one))} for one in (z_image, qwen_image, qwen_edit, sdxl)]
    models[1]["stages"] = {"diffusion": {"adapters": [{"source": str(lora), "weight": 0.5}]}}
    with running("--config", write_config(tmp_path_factory.mktemp("config"), *models)) as server:
        yield server


def draw(server, model, seed, prompt, size, **fields):
    answer = server.client.images.generate(model=model, prompt=prompt, size=size, extra_body={"seed": seed, **fields})
    return answer.data[0].b64_json


def opened(content):
    return Image.open(io.BytesIO(content))


@pytest.mark.parametrize("build", [z_image, qwen_image])
def test_alone_and_in_a_batch_it_draws_the_pictures_of_diffusers(drawing, build, lora):
    pipeline = miniature(build) if build is z_image else with_loras(build, {lora: 0.5})
    guided = {"negative_prompt": "blur", "guidance_scale" if build is z_image else "true_cfg_scale": 2}
    asked = [
        {"prompt": prompt, "size": size, "num_inference_steps": 20, **guided}
        for prompt, size in [("a cat", "64x48"), ("a dog, 海 " * 9, "64x48"), ("too long " * 300, "32x80")]
    ]
    expected = [drawn(pipeline, seed, **one) for seed, one in enumerate(asked)]
    assert_same_image(draw(drawing, build.__name__, 0, **asked[0]), expected[0])
    busy = {"model": build.__name__, "prompt": "x", "size": "256x256", "num_inference_steps": 200}
    with drawing.counting(build.__name__) as done, leaving(drawing, "/v1/images/generations", busy):
        drawing.wait_until(lambda: drawing.replicas(build.__name__, "diffusion")[0]["running"])
        with ThreadPoolExecutor() as pool:
            pictures = list(pool.map(lambda seed: draw(drawing, build.__name__, seed, **asked[seed]), range(3)))
    assert done["steps"] > done["passes"]
    for picture, right in zip(pictures, expected, strict=True):
        assert_same_image(picture, right)


def test_turbo_streams_previews_on_its_own_defaults(drawing):
    asked = {"prompt": "a cat", "size": "64x64"}
    *previews, done = drawing.client.images.generate(**asked, stream=True, partial_images=2, extra_body={"seed": 4})
    assert len(previews) == 2
    assert_same_image(done.b64_json, drawn(miniature(z_image), 4, **asked, num_inference_steps=8, guidance_scale=0))


def test_an_edit_of_two_pictures_is_that_of_diffusers(drawing):
    pictures, fields = [noise_png(1, 48, 64), noise_png(2, 90, 30)], {"negative_prompt": " ", "num_inference_steps": 2}
    answers = [
        drawing.client.images.edit(
            model="qwen_edit", image=some, prompt="mix", size="64x48", extra_body=fields | {"seed": 3}
        )
        for some in (pictures, pictures[:1])
    ]
    both, one = (answer.data[0].b64_json for answer in answers)
    assert_same_image(
        both, drawn(miniature(qwen_edit), 3, "64x48", prompt="mix", image=[*map(opened, pictures)], **fields)
    )
    assert pixel_errors(both, one).mean() > 1


def test_a_whole_pipeline_draws_with_no_ar_stage(drawing):
    answer = drawing.client.images.generate(model="sdxl", prompt="a cat", n=2, extra_body={"seed": 5, **STEPS})
    for seed, image in enumerate(answer.data, 5):
        assert_same_image(image.b64_json, drawn(miniature(sdxl), seed, prompt="a cat", **STEPS))
    assert (answer.size, [row["stage"] for row in drawing.replicas("sdxl")]) == ("64x64", ["diffusion"])


def test_a_mask_is_transparent_or_else_white_where_it_paints(drawing):
    white, picture = np.tri(64, dtype=np.uint8) * 255, noise_png(1)
    painter = diffusers.AutoPipelineForInpainting.from_pipe(miniature(sdxl))
    right = drawn(
        painter, 1, "64x64", prompt="a cat", image=opened(picture), mask_image=Image.fromarray(white), **STEPS
    )
    asked = {"image": picture, "prompt": "a cat", "extra_body": {"seed": 1, **STEPS}}
    for mask in (white, np.dstack([np.full_like(white, 99)] * 3 + [255 - white])):
        assert_same_image(drawing.client.images.edit(model="sdxl", mask=png(mask), **asked).data[0].b64_json, right)
    in_json = {"model": "sdxl", "prompt": "a cat", "seed": 1, **STEPS}
    for name, content in (("image", picture), ("mask", png(white))):
        in_json[name] = {"image_url": f"data:image/png;base64,{base64.b64encode(content).decode()}"}
    assert_same_image(drawing.http.post("/v1/images/edits", json=in_json).json()["data"][0]["b64_json"], right)
    for model, mask in (("sdxl", b"no picture"), ("qwen_edit", png(white))):
        with pytest.raises(openai.BadRequestError, match="mask"):
            drawing.client.images.edit(model=model, mask=mask, **asked)


def test_a_whole_pipeline_stops_between_steps_when_its_client_leaves(drawing):
    slow = {"model": "sdxl", "prompt": "x", "size": "512x512", "num_inference_steps": 200}
    with drawing.counting("sdxl") as done, leaving(drawing, "/v1/images/generations", slow):
        drawing.wait_until(lambda: drawing.replicas("sdxl")[0]["running"])
    assert done["passes"] < 200
    assert done["images"] == 0


def test_a_drawing_outlives_the_replica_of_a_whole_pipeline(drawing):
    asked = {"prompt": "a cat", "size": "256x256", "num_inference_steps": 100}
    with ThreadPoolExecutor() as pool:
        picture = pool.submit(draw, drawing, "sdxl", 2, **asked)
        drawing.wait_until(lambda: drawing.replicas("sdxl")[0]["running"])
        drawing.processes("sdxl", "diffusion")[0].kill()
        right = drawn(miniature(sdxl), 2, **asked)
    assert_same_image(picture.result(), right)
