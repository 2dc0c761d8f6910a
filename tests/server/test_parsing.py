"""The gateway's pure parts."""

import base64
import io
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from baton.errors import BadRequest
from baton.server.bodies import flatten, unfold_form
from baton.server.conversation import for_template
from baton.server.media import decode_image, read_data_url
from baton.server.schemas import Message
from baton.server.thought import ThoughtSplitter


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("\n<think> a < b </think>\n c </think> ", ("a < b", "c </think> ")),
        ("<think>cut </thi", ("cut </thi", "")),
        (" plain <think>x</think>", ("", " plain <think>x</think>")),
        ("<thin", ("", "<thin")),
    ],
)
@given(cuts=st.lists(st.integers(0, 40)))
def test_a_thought_splits_the_same_however_it_arrives(text, parts, cuts):
    splitter, cuts = ThoughtSplitter(), [0, *sorted(cuts), 99]
    pieces = [splitter.feed(text[start:stop], stop == 99) for start, stop in pairwise(cuts)]
    assert tuple(map("".join, zip(*pieces, strict=True))) == parts


def test_a_form_may_nest_its_values_in_any_clients_way():
    form = [
        ("prompt", "{}"),
        ("image[]", b"1"),
        ("url", "data:,2"),
        ("image", b"3"),
        ("extra_params[think]", "true"),
        ("extra_params[cfg_interval][]", "0"),
        ("extra_params[cfg_interval][1]", "1"),
        ("extra_params", '{"cfg_img_scale": 2}'),
        ("seed", "null"),
        ("size", ""),
    ]
    assert flatten(unfold_form(form)) == {
        "prompt": "{}",
        "images": [b"1", "data:,2", b"3"],
        "think": "true",
        "cfg_interval": ["0", "1"],
        "cfg_img_scale": 2,
    }


@pytest.mark.parametrize(
    "encode", [base64.encodebytes, base64.urlsafe_b64encode, lambda data: base64.b64encode(data)[:-2]]
)
def test_base64_is_read_as_people_send_it(encode):
    assert read_data_url("data:x/y;base64," + encode(bytes(range(256))).decode(), "image") == bytes(range(256))


def saved(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def test_a_picture_comes_out_upright_in_8_bits_on_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_image(saved(Image.new("RGB", (4, 2)), "jpeg", exif=exif), "image").size == (2, 4)
    assert (
        decode_image(saved(Image.fromarray(np.full((1, 1), 0x8000, np.uint16)), "png"), "image").getpixel((0, 0))
        == (128,) * 3
    )
    assert decode_image(saved(Image.new("P", (1, 1)), "gif", transparency=0), "image").getpixel((0, 0)) == (255,) * 3


def test_too_many_pixels_are_refused_before_they_are_decoded():
    with pytest.raises(BadRequest, match="pixels"):
        decode_image(saved(Image.new("1", (15000, 15000)), "png"), "image")


def test_vllm_gets_no_address_to_fetch_and_no_cache_key():
    def message(**part):
        return [Message(role="user", content=[part])]

    [cleaned] = for_template(message(type="image_url", image_url={"url": "data:,x"}, uuid="theirs"))
    assert cleaned == {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,x"}}]}
    for part in (
        {"type": "video_url", "video_url": {"url": "http://a.invalid/"}},
        {"type": "input_image", "image_url": "file:a"},
    ):
        with pytest.raises(BadRequest, match="does not fetch"):
            for_template(message(**part))
