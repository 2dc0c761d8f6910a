"""Decodes and encodes pictures. The functions that are not async block: call them in a thread."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageSequence
from pillow_heif import register_heif_opener

from baton.errors import BadRequest
from baton.models.size import Size
from baton.server.media.intake import MediaReader

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
OPAQUE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}  # in which a profile is applied; RGB for any other
SRGB = ImageCms.createProfile("sRGB")
SUBFILE_TYPE, IS_PREVIEW, MOST_PREVIEWS = 254, 1, 32  # a TIFF page's tag, and its bit for a smaller copy of another
HELD_PIXEL_BYTES = 4  # as Pillow holds RGB
DECODING_PIXEL_BYTES = 16  # with the copies that turning it, its profile and its transparency may take

Fit = Callable[[Size], Size]
"""The size at which a model needs a picture of a given size."""

Image.MAX_IMAGE_PIXELS = None  # the limit is the configuration's
register_heif_opener()


async def read_image(media: MediaReader, source: str | bytes, param: str, fit: Fit = lambda size: size) -> Image.Image:
    """Reads a picture, and scales it down before the next one is decoded, so that few are ever held at full size."""
    opened = await media.work(partial(open_image, await media.read(source, param), param), memory=0)
    pixels = opened.width * opened.height
    media.count_pixels(pixels, param)
    image = await media.work(lambda: _fitted(decode_image(opened, param), fit), DECODING_PIXEL_BYTES * pixels)
    media.hold(HELD_PIXEL_BYTES * image.width * image.height)
    return image


async def read_mask(media: MediaReader, source: str | bytes) -> Image.Image:
    opened = await media.work(partial(open_image, await media.read(source, "mask"), "mask"), memory=0)
    pixels = opened.width * opened.height
    media.count_pixels(pixels, "mask")
    media.hold(pixels)
    return await media.work(partial(_decode_mask, opened), DECODING_PIXEL_BYTES * pixels)


def _decode_mask(opened: Image.Image) -> Image.Image:
    """White where the picture is to be painted: where the mask is transparent or, if it is so nowhere, white."""
    with _as_bad_request("mask"):
        opened.load()
        _turn_upright(opened)
        alpha = opened.convert("RGBA").getchannel("A") if opened.has_transparency_data else None
    if alpha and alpha.getextrema() != (255, 255):
        return ImageOps.invert(alpha)
    return decode_image(opened, "mask").convert("L")


def _fitted(image: Image.Image, fit: Fit) -> Image.Image:
    """Scales an image down to the size that the model needs, if the model would leave one of that size as it is."""
    size = fit(Size(image.height, image.width))
    if size.height * size.width >= image.height * image.width or fit(size) != size:
        return image
    with closing(image):
        return image.resize((size.width, size.height), Image.Resampling.BICUBIC)


def open_image(data: bytes, param: str) -> Image.Image:
    """Opens an image by its header, without decoding its pixels."""
    with _as_bad_request(param):
        return Image.open(io.BytesIO(data), formats=FORMATS)


def decode_image(opened: Image.Image, param: str) -> Image.Image:
    """Decodes an opened image to upright 8-bit sRGB, with white behind whatever is transparent."""
    if opened.mode in ("I", "F"):
        raise BadRequest(f"{param}: the image has 32-bit values of no known range; save it with 8 or 16", param)
    with _as_bad_request(param):
        has_pages = _has_pages(opened)
    if has_pages:
        raise BadRequest(f"{param}: the TIFF has several pages; send each as an image of its own", param)
    with _as_bad_request(param), opened:
        opened.load()
        _turn_upright(opened)
        image = _in_opaque_srgb(opened)
    if image is not opened:
        opened.close()  # which frees its pixels, though the caller still has it
    image.info.clear()  # or a later reader might turn it again
    return image


@contextmanager
def _as_bad_request(param: str) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise BadRequest(f"{param}: this is not an image in one of {', '.join(FORMATS)}", param) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadRequest(f"{param}: the image is damaged: {error}", param) from None


def encode_image(pixels: np.ndarray, format: str, quality: int, size: Size | None) -> str:
    """Encodes pixels as an image file in bare base64, scaled to `size` if there is one."""
    # zlib's default level takes four times as long, for files a tenth smaller.
    options = {"compress_level": 1} if format == "png" else {"quality": quality}
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    if size:
        image = image.resize((size.width, size.height), Image.Resampling.LANCZOS)
    image.save(buffer, format, **options)
    return base64.b64encode(buffer.getbuffer()).decode()


def _turn_upright(image: Image.Image) -> None:
    """Turns an image as its metadata says. As viewers do, it ignores an EXIF block that is damaged."""
    with suppress(Exception):  # Pillow's reader raises many kinds, and may do so after it has turned the image
        ImageOps.exif_transpose(image, in_place=True)


def _has_pages(opened: Image.Image) -> bool:
    if opened.format != "TIFF":
        return False
    pages: Iterator[Any] = islice(ImageSequence.Iterator(opened), 1, MOST_PREVIEWS)
    found = any(not page.tag_v2.get(SUBFILE_TYPE, 0) & IS_PREVIEW for page in pages)
    opened.seek(0)
    return found


def _in_opaque_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):
        image = _in_8_bits(image)
    if not image.has_transparency_data:
        return _in_srgb(image, profile)
    white = Image.new("RGB", image.size, "white")
    white.paste(_in_srgb(image, profile), mask=image.convert("RGBA").getchannel("A"))
    return white


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Scales 16-bit grey to 8 bits. Pillow's conversion would clip the values."""
    values = np.asarray(grey)
    image = Image.fromarray((values >> 8).astype(np.uint8))
    if "transparency" in grey.info:
        image.putalpha(Image.fromarray(values != grey.info["transparency"]).convert("L"))
    return image


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Converts to sRGB. As viewers do, it ignores a profile that is damaged, or is for another kind of image."""
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(own).startswith("sRGB IEC61966"):  # whose values must not move
                colours = image.convert(OPAQUE_MODES.get(image.mode, "RGB"))
                return ImageCms.profileToProfile(colours, own, SRGB, outputMode="RGB") or colours
    return image if image.mode == "RGB" else image.convert("RGB")  # a copy would hold Python's lock
