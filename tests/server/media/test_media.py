"""Pictures as people have them come out as a clean one would."""

import asyncio
import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY

from baton.config import Config
from baton.errors import BadRequest
from baton.models.ar.video import Video
from baton.models.family import VllmFamily
from baton.server.media.fetch import Fetcher
from baton.server.media.intake import MediaReader
from baton.server.media.pictures import read_image
from baton.server.pipelines.conversation import for_template
from baton.server.schemas import Message
from tests.support.cases import data_url
from tests.support.chat import video
from tests.support.videos import encode, numbered

CLEAN = Image.new("RGB", (96, 64), "white")
CLEAN.paste((255, 0, 0), (0, 0, 32, 32))
CLEAN.paste((0, 0, 255), (64, 0, 96, 64))
GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def decode(data):
    return asyncio.run(read_image(MediaReader(Fetcher(Config())), data, "image"))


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
    intake = MediaReader(Fetcher(Config(limits=limits)))
    return asyncio.run(for_template([Message(role="user", content=parts)], intake, VllmFamily(None)))[0]["content"]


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
    [attached] = for_vllm({"image_url": data_url(turned("png"), "image/jpeg"), "uuid": "theirs"})
    assert np.array_equal(attached.data, CLEAN)
    embeddings = {"type": "image_embeds", "image_embeds": "AAAA"}
    assert for_vllm(embeddings | {"uuid": "theirs"}) == [embeddings]


@pytest.mark.parametrize("kind", ["image_url", "video_url", "audio_url"])
def test_vllm_gets_no_address_and_no_playlist(kind):
    with pytest.raises(BadRequest, match="allowed_folders"):
        for_vllm({"type": kind, kind: {"url": "file:///a"}})
    with pytest.raises(BadRequest, match="this is not"):
        for_vllm({"type": kind, kind: {"url": data_url(b"ffconcat version 1.0\nfile other.mp4\n")}})


def adobe_rgb_profile():
    """Pillow's profile of sRGB, with the primaries and the gamma of Adobe RGB in the place of its own."""
    data = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"r": (0.60974, 0.31111, 0.01947),
        b"g": (0.20528, 0.62567, 0.06087),
        b"b": (0.14919, 0.06322, 0.74457),
    }
    for channel, primary in primaries.items():
        [colour], [curve] = (struct.unpack_from(">I", data, data.index(channel + tag) + 4) for tag in (b"XYZ", b"TRC"))
        struct.pack_into(">3i", data, colour + 8, *(round(value * 65536) for value in primary))
        struct.pack_into(">HHi", data, curve + 8, 0, 0, round(563 / 256 * 65536))
    return bytes(data)


@pytest.mark.parametrize(
    ("format", "mode"), [("png", "RGB"), ("png", "RGBA"), ("png", "P"), ("tiff", "RGB"), ("jpeg", "RGB")]
)
def test_colours_are_converted_by_their_profile(format, mode):
    twin = Image.new("RGB", (16, 16), (113, 199, 48)).convert(mode, palette=Image.Palette.ADAPTIVE)
    colour = decode(saved(twin, format, icc_profile=adobe_rgb_profile())).getpixel((8, 8))
    assert np.abs(np.subtract(colour, (0, 200, 0))).max() <= 12


@pytest.mark.parametrize(
    "profile", [b"damaged", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()], ids=len
)
def test_a_profile_of_srgb_or_a_damaged_one_changes_nothing(profile):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    np.testing.assert_array_equal(decode(saved(Image.fromarray(noise), "png", icc_profile=profile)), noise)


def test_a_tiff_of_several_pages_is_refused():
    with pytest.raises(BadRequest, match="several pages"):
        decode(saved(CLEAN, "tiff", save_all=True, append_images=[CLEAN, CLEAN]))


def test_transparent_black_in_16_bits_is_white():
    values = Image.fromarray(np.array([[0, 1, 0x8000]], np.uint16))
    assert np.asarray(decode(saved(values, "png", transparency=0)))[0, :, 0].tolist() == [255, 0, 128]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotation": 90},
        {"is_mirrored": True},
        {"is_mirrored": True, "rotation": 90},
        {"x264-params": "sar=2/1"},
        {"format": "avi", "codec": "libx264"},
        {"format": "mpegts", "dropped_packets": 10, "bf": "0", "sc_threshold": "0"},
    ],
    ids=str,
)
def test_a_reader_of_vllm_gets_the_frames_that_a_player_shows(options):
    data = encode(numbered(40), **options)
    [message] = asyncio.run(
        for_template([Message(role="user", content=[video(data)])], MediaReader(Fetcher(Config())), VllmFamily(None))
    )
    passed_on = message["content"][0].data.tobytes()
    frames, facts = VIDEO_LOADER_REGISTRY.load("opencv").load_bytes(passed_on, num_frames=-1)
    shown = Video(data).frames(range(len(Video(data))))
    assert (frames.shape, round(facts["fps"])) == (shown.shape, 10)
    assert np.abs(frames.astype(int) - shown).mean((1, 2, 3)).max() < 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [bytes(range(16)), b"MM\0*\0\0\xff\xff", b"II"])
def test_a_damaged_exif_block_is_ignored(format, block):
    clean, spoilt = (saved(CLEAN, format, dpi=(72, 72), **more) for more in ({}, {"exif": b"Exif\0\0" + block}))
    assert clean != spoilt
    assert decode(spoilt).tobytes() == decode(clean).tobytes()
