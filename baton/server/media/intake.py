"""The media of one request, counted against its limits as they are read."""

from collections.abc import Callable

from baton.config import LimitsConfig
from baton.errors import BadRequest
from baton.server.media.fetch import Fetcher


def check_count(limits: LimitsConfig, count: int, param: str) -> None:
    if count > (most := limits.media_items):
        raise BadRequest(f"{param}: a request may have at most {most} images or other media, not {count}", param)


class MediaReader:
    def __init__(self, fetcher: Fetcher, hold_bytes: Callable[[int], object] = lambda _: None) -> None:
        self.limits = fetcher.limits
        self._fetcher, self._hold, self._pixels = fetcher, hold_bytes, 0

    async def read(self, source: str | bytes, param: str, is_video: bool = False) -> bytes:
        data = await self._fetcher.read(source, param, is_video)
        self._hold(len(data))
        return data

    def count_pixels(self, pixels: int, param: str) -> None:
        """Counts an image's pixels before they are decoded, since a file of 15 kB can hold a hundred million."""
        if pixels > (most := self.limits.image_pixels):
            raise BadRequest(f"{param}: the image has more than {most:,} pixels; scale it down", param)
        self._pixels += pixels
        if self._pixels > (most := self.limits.request_pixels):
            raise BadRequest(f"{param}: the images have more than {most:,} pixels together; scale them down", param)
        self._hold(4 * pixels)
