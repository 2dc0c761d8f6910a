import io

import openai
import pytest
from PIL import Image

from tests.support.cases import assert_same_image, data_url, noise_png, open_image, pixel_errors

QUICK = {"num_inference_steps": 3, "seed": 1}


def generate(server, **fields):
    return server.client.images.generate(prompt="a fox", extra_body=QUICK | fields)


def image_of(server, **fields):
    return generate(server, **fields).data[0].b64_json


@pytest.mark.parametrize(
    ("asked", "drawn"),
    [("auto", "128x128"), ("96x48", "96x48"), ("1536x1024", "128x80"), ("1024x1536", "80x128"), ("50x3", "48x16")],
)
def test_a_size_is_drawn_as_nearly_as_the_model_can(server, asked, drawn):
    response = generate(server, size=asked)
    assert response.size == drawn == "{}x{}".format(*open_image(response.data[0].b64_json).size)


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
def test_each_output_format(server, format):
    response = generate(server, output_format=format)
    assert response.output_format == open_image(response.data[0].b64_json).format.lower() == format


def test_compression_sets_the_quality(server):
    rough, fine = (image_of(server, output_format="jpeg", output_compression=level) for level in (10, 100))
    assert len(rough) < len(fine) / 2


def test_the_seed_in_the_response_repeats_each_image(server):
    first, other = generate(server, seed=None, n=2), generate(server, seed=None)
    assert first.seed != other.seed
    assert [image.seed for image in first.data] == [first.seed, first.seed + 1]
    assert_same_image(image_of(server, seed=first.seed + 1), first.data[1].b64_json)


@pytest.mark.parametrize("seed", [0, -(2**63), 2**63 - 1])
def test_any_64_bit_seed_is_a_seed(server, seed):
    response = generate(server, seed=seed, n=2, think=True, do_sample=True, max_think_tokens=3)
    assert (response.seed, len(response.data)) == (seed, 2)


def test_usage_counts_the_prompt_and_the_latent_tokens(server):
    usage = server.client.images.generate(prompt="a red fox in the snow", size="64x32", n=2, extra_body=QUICK).usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (8, 16, 24)


def test_a_field_means_the_same_under_each_name_and_in_each_place(server):
    expected = image_of(server, extra_params={"cfg_text_scale": 2})
    for fields in (
        {"guidance_scale": 2},
        {"cfg_text_scale": 2, "guidance_scale": 9},
        {"extra_body": {"cfg_text_scale": 2}},
    ):
        assert_same_image(image_of(server, **fields), expected)
    assert pixel_errors(image_of(server), expected).mean() > 1


def test_a_sampled_thought_follows_the_seed(server):
    fields = {"think": True, "do_sample": True, "text_temperature": 1.5, "max_think_tokens": 12}
    first, again, other = (generate(server, **fields, seed=seed).data[0].revised_prompt for seed in (1, 1, 2))
    assert first == again != other


def test_an_edit_is_the_same_in_json_and_in_a_form(server):
    images, fields = [noise_png(1), noise_png(2, 64, 96)], QUICK | {"extra_params": {"cfg_interval": [0.5, 0.9]}}
    form = server.client.images.edit(prompt="[1]", image=images, extra_body=fields)
    body = {"prompt": "[1]", "images": [{"image_url": data_url(image)} for image in images]}
    assert form.size == "96x64"
    assert_same_image(
        server.http.post("/v1/images/edits", json=body | fields).json()["data"][0]["b64_json"], form.data[0].b64_json
    )


def test_previews_come_in_order_and_approach_the_image(server):
    options = {"prompt": "a fox", "extra_body": {"num_inference_steps": 21, "seed": 3}}
    *previews, final = server.client.images.generate(**options, stream=True, partial_images=3)
    assert [preview.partial_image_index for preview in previews] == [0, 1, 2]
    first, second, third = (pixel_errors(preview.b64_json, final.b64_json).mean() for preview in previews)
    assert first > second > third > 0
    assert (final.type, final.size, final.usage.output_tokens) == ("image_generation.completed", "128x128", 64)
    assert_same_image(final.b64_json, server.client.images.generate(**options).data[0].b64_json)


def test_without_partial_images_a_stream_is_one_event(server):
    events = server.client.images.edit(prompt="x", image=noise_png(1), stream=True, extra_body=QUICK)
    assert [event.type for event in events] == ["image_edit.completed"]


def test_what_front_ends_send_by_default_works(server):
    body = {"model": "dall-e-2", "size": "512x512", "response_format": "b64_json", "user": "u", "quality": "hd"}
    response = generate(server, **body, style=None, moderation="low")
    assert (response.model, response.data[0].url) == ("bagel", None)


@pytest.mark.parametrize(
    "fields",
    [
        *({"size": size} for size in ("big", "512", "0x64", "-16x16", "64x64x64", "9" * 400 + "x1", 512)),
        {"n": 0},
        {"n": 11},
        {"n": 2, "stream": True},
        {"seed": 2**63},
        {"prompt": ""},
        {"num_inference_steps": 1},
        {"guidance_scale": "NaN"},
        {"timestep_shift": 0},
        {"cfg_interval": [0.9, 0.1]},
        {"cfg_renorm_type": "other"},
        {"partial_images": 4},
        {"output_format": "svg"},
        {"response_format": "url", "stream": True},
        {"background": "transparent"},
        {"lora": {"name": "x"}},
        {"extra_params": "{"},
        {"model": "chat"},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_bad_field_is_a_400_that_names_it(server, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        generate(server, **fields)
    assert caught.value.param == next(iter(fields))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"image": b"not a picture"}, "not an image"),
        ({"image": noise_png(1)[:300]}, "damaged"),
        ({"image": noise_png(1), "mask": noise_png(1)}, "mask"),
        ({"image": [noise_png(1)] * 17}, "at most 16"),
    ],
)
def test_a_bad_upload_is_a_400_that_says_why(server, options, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        server.client.images.edit(prompt="x", **options)


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
def test_an_image_of_any_shape_can_be_edited(server, size):
    Image.new("L", size).save(upload := io.BytesIO(), "png")
    drawn = open_image(
        server.client.images.edit(prompt="x", image=upload.getvalue(), extra_body=QUICK).data[0].b64_json
    )
    assert drawn.size == {(1, 1): (64, 64), (3000, 1): (128, 16), (1, 3000): (16, 128)}[size]
