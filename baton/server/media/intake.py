"""The media of one request, counted against its limits as they are read."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TypeVar

from baton.config import LimitsConfig
from baton.errors import BadRequest
from baton.fairness import FairPool
from baton.processes import usable_cores
from baton.server.media.fetch import Fetcher
from baton.server.media.links import LinkStore
from baton.telemetry.traces import current_trace

Result = TypeVar("Result")

# Work that takes much memory has one thread, so that its memory is bounded and no ordinary picture waits for it.
LARGE_WORK_BYTES = 128 << 20
FOR_LARGE_WORK, FOR_SMALL_WORK = FairPool(1, "large-media"), FairPool(min(8, usable_cores()), "media")


def check_count(limits: LimitsConfig, count: int, param: str) -> None:
    if count > (most := limits.media_items):
        raise BadRequest(f"{param}: a request may have at most {most} images or other media, not {count}", param)


class MediaReader:
    def __init__(
        self,
        fetcher: Fetcher,
        holding_bytes: Callable[[int], AbstractContextManager[None]] = lambda _: nullcontext(),
        links: LinkStore | None = None,
    ) -> None:
        self.limits = fetcher.limits
        self.held = ExitStack()  # the bytes that count until the request has ended
        self.taken_out: dict[str, bytes] = {}  # of a large body, by the URL that stands for each there
        self._fetcher, self._holding, self._links, self.pixels = fetcher, holding_bytes, links, 0

    def hold(self, count: int) -> None:
        self.held.enter_context(self._holding(count))

    async def read(self, source: str | bytes, param: str, limit: int | None = None) -> bytes:
        if isinstance(source, str) and len(source) < 100:
            source = self.taken_out.get(source, source)
        if isinstance(source, str) and self._links:  # the server may not be able to reach itself
            source = await self._links.behind(source) or source
        return await self._fetcher.read(source, param, limit, self.hold)

    async def work(self, work: Callable[[], Result], memory: int) -> Result:
        """Does blocking work in this client's turn. `memory` is the most bytes that it takes meanwhile."""
        pool = FOR_LARGE_WORK if memory >= LARGE_WORK_BYTES else FOR_SMALL_WORK
        return await pool.run(current_trace().share, work, self._holding(memory))

    def count_pixels(self, pixels: int, param: str) -> None:
        """Counts an image's pixels before they are decoded, since a file of 15 kB can hold a hundred million."""
        if pixels > (most := self.limits.image_pixels):
            raise BadRequest(f"{param}: the image has more than {most:,} pixels; scale it down", param)
        self.pixels += pixels
        if self.pixels > (most := self.limits.request_pixels):
            raise BadRequest(f"{param}: the images have more than {most:,} pixels together; scale them down", param)
