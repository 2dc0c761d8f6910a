"""Pictures in and out. The functions that are not async block: call them in a thread."""

import asyncio
import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps
from pillow_heif import register_heif_opener

from baton.errors import BadRequest
from baton.models.size import Size
from baton.server.intake import Intake

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

Image.MAX_IMAGE_PIXELS = None  # the limit is the configuration's
register_heif_opener()


async def read_image(intake: Intake, source: str | bytes, param: str) -> Image.Image:
    opened = await asyncio.to_thread(open_image, await intake.read(source, param), param)
    intake.count_pixels(opened.width * opened.height, param)
    return await asyncio.to_thread(decode_image, opened, param)


def open_image(data: bytes, param: str) -> Image.Image:
    """Reads only the header."""
    with _refusing(param):
        return Image.open(io.BytesIO(data), formats=FORMATS)


def decode_image(opened: Image.Image, param: str) -> Image.Image:
    """As upright 8-bit RGB, with white behind whatever is transparent."""
    if opened.mode in ("I", "F"):
        raise BadRequest(f"{param}: the image has 32-bit values of no known range; save it with 8 or 16", param)
    with _refusing(param), opened:
        image = _flatten(ImageOps.exif_transpose(opened))
    image.info.clear()  # or a later reader might turn it again
    return image


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise BadRequest(f"{param}: this is not an image in one of {', '.join(FORMATS)}", param) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadRequest(f"{param}: the image is damaged: {error}", param) from None


def encode_image(pixels: np.ndarray, format: str, quality: int, size: Size | None) -> str:
    """As bare base64, scaled to `size` if there is one."""
    # zlib's default level takes four times as long, for files a tenth smaller.
    options = {"compress_level": 1} if format == "png" else {"quality": quality}
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    (image.resize((size.width, size.height), Image.Resampling.LANCZOS) if size else image).save(
        buffer, format, **options
    )
    return base64.b64encode(buffer.getbuffer()).decode()


def _flatten(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip rather than scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(image, mask=image.getchannel("A"))
    return white
