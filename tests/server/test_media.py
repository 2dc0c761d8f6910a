"""Pictures as people have them come out as a clean one would."""

import asyncio
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from baton.config import Config
from baton.errors import BadRequest
from baton.server.conversation import for_template
from baton.server.fetch import Fetcher
from baton.server.intake import Intake
from baton.server.media import read_image
from baton.server.schemas import Message
from tests.support.cases import data_url

CLEAN = Image.new("RGB", (96, 64), "white")
CLEAN.paste((255, 0, 0), (0, 0, 32, 32))
CLEAN.paste((0, 0, 255), (64, 0, 96, 64))
GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def decode(data):
    return asyncio.run(read_image(Intake(Fetcher(Config())), data, "image"))


def saved(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def turned(format, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **options)


def transparent():
    pixels = np.array(CLEAN.convert("RGBA"))
    pixels[(pixels == 255).all(-1)] = 0
    return Image.fromarray(pixels)


PICTURES = {
    "turned png": turned("png"),
    "turned webp": turned("webp", lossless=True),
    "turned tiff": turned("tiff"),
    "turned heic": (Path(__file__).parent / "data" / "turned.heic").read_bytes(),
    "cmyk jpeg": saved(CLEAN.convert("CMYK"), "jpeg", quality=100),
    "palette": saved(CLEAN.quantize(), "png"),
    "transparent png": saved(transparent(), "png"),
    "transparent gif": saved(transparent(), "gif"),
    "animated gif": saved(CLEAN, "gif", save_all=True, append_images=[CLEAN.rotate(180)]),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_equals_the_clean_one(name):
    np.testing.assert_array_equal(decode(PICTURES[name]), CLEAN)


@pytest.mark.parametrize("format", ["png", "tiff"])
@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257], ids=["8", "16"])
def test_grey_keeps_its_levels(pixels, format):
    np.testing.assert_array_equal(decode(saved(Image.fromarray(pixels), format)), np.dstack([GREY] * 3))


def test_too_many_pixels_are_refused_before_they_are_decoded():
    with pytest.raises(BadRequest, match="pixels"):
        decode(saved(Image.new("1", (15000, 15000)), "png"))


def for_vllm(*parts, **limits):
    intake = Intake(Fetcher(Config(limits=limits)))
    return asyncio.run(for_template([Message(role="user", content=parts)], intake))[0]["content"]


def test_a_requests_pictures_share_one_limit():
    part = {"image_url": data_url(saved(CLEAN, "png"))}
    assert len(for_vllm(part, part, request_pixels=2 * 96 * 64)) == 2
    with pytest.raises(BadRequest, match="pixels together"):
        for_vllm(part, part, part, request_pixels=2 * 96 * 64)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_values_of_no_known_range_are_refused(mode):
    with pytest.raises(BadRequest, match="32-bit"):
        decode(saved(Image.new(mode, (4, 4)), "tiff"))


def test_vllm_gets_pixels_and_no_cache_key():
    assert for_vllm({"image_url": data_url(turned("png"), "image/jpeg"), "uuid": "theirs"}) == [
        {"type": "image_pil", "image_pil": CLEAN}
    ]
    embeddings = {"type": "image_embeds", "image_embeds": "AAAA"}
    assert for_vllm(embeddings | {"uuid": "theirs"}) == [embeddings]


@pytest.mark.parametrize("kind", ["image_url", "video_url", "audio_url"])
def test_vllm_gets_no_address_and_no_playlist(kind):
    with pytest.raises(BadRequest, match="allowed_folders"):
        for_vllm({"type": kind, kind: {"url": "file:///a"}})
    with pytest.raises(BadRequest, match="this is not"):
        for_vllm({"type": kind, kind: {"url": data_url(b"ffconcat version 1.0\nfile other.mp4\n")}})
