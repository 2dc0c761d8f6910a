"""Pictures in and out. These functions block: call them in a thread."""

import base64
import io
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
from PIL import Image, ImageOps

from baton.errors import BadRequest

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 120_000_000


def require_data_url(url: str, param: str) -> None:
    if url[:5].lower() != "data:":
        raise BadRequest(f"{param}: this server does not fetch URLs. Send the content as a data: URL", param)


def read_data_url(url: str, param: str) -> bytes:
    require_data_url(url, param)
    header, _, content = url.partition(",")
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(content)
    try:
        return base64.urlsafe_b64decode("".join(unquote(content).split()) + "==")
    except ValueError:
        raise BadRequest(f"{param}: the data: URL is not valid base64", param) from None


def decode_image(source: str | bytes, param: str) -> Image.Image:
    """An upload or a data URL, as upright 8-bit RGB, with white behind whatever is transparent."""
    data = read_data_url(source, param) if isinstance(source, str) else source
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _flatten(ImageOps.exif_transpose(opened))
    except Image.DecompressionBombError:
        raise BadRequest(f"{param}: the image has more than {MAX_PIXELS:,} pixels; scale it down", param) from None
    except Image.UnidentifiedImageError:
        raise BadRequest(f"{param}: this is not an image in one of {', '.join(FORMATS)}", param) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadRequest(f"{param}: the image is damaged: {error}", param) from None


def encode_image(pixels: np.ndarray, format: str = "png", quality: int = 100) -> str:
    """As bare base64."""
    # zlib's default level takes four times as long, for files a tenth smaller.
    options = {"compress_level": 1} if format == "png" else {"quality": quality}
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, **options)
    return base64.b64encode(buffer.getbuffer()).decode()


def _flatten(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip rather than scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(image, mask=image.getchannel("A"))
    return white
