"""Decodes data: URLs. It imports little, since the process that parses a large body needs it."""

from urllib.parse import unquote, unquote_to_bytes

import pybase64

FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's own way to send frames that the client has chosen
TAKEN_OUT = "data:;taken-out,"  # and a digest: what stands in a large body for a URL that has been decoded


def as_data_url(content: str) -> str:
    """The URL for a field of bare base64. Some clients send a whole data: URL there."""
    return content if content[:5].lower() == "data:" else f"data:;base64,{content}"


def decode_data_url(url: str) -> bytes:
    """The content of a data: URL, or `ValueError`. Its media type is not read, since clients often get it wrong."""
    header, _, content = url.partition(",")
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(content)
    plain = "".join(unquote(content).split()).rstrip("=")
    standard = plain.replace("-", "+").replace("_", "/")  # `altchars` would take the one alphabet or the other
    return pybase64.b64decode(standard + "=" * (-len(plain) % 4))
