"""The images that a gateway keeps in its memory for an hour, each behind a link that nobody could guess."""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from baton.errors import BadRequest, Overloaded

FOLDER = "/v1/images/files/"
LIFE_SECONDS = 3600
NAME = re.compile(r"[\w-]{43}\.(png|jpeg|webp)", re.ASCII)
LONGEST_LINK = 2048

Peers = Callable[[str], Awaitable[bytes | None]]
"""Asks all the gateways for the file of this name."""


class _Kept(NamedTuple):
    content: bytes
    expires_at: float


class LinkStore:
    def __init__(self, peers: Peers | None = None) -> None:
        self._peers = peers
        self._files: dict[str, _Kept] = {}  # the oldest first
        self._used = 0  # bytes that are kept or reserved

    @contextmanager
    def reserving(self, size: int, most: int) -> Iterator[None]:
        """Keeps room for images that are yet to be drawn. Raises if the store would then pass `most` bytes."""
        advice = "Ask for b64_json"
        if size > most:
            raise BadRequest(f"response_format: links may hold {most:,} bytes in all. {advice}", "response_format")
        if self._used + size > most:
            message = f"The server is at its limit of {most:,} bytes of images behind links. {advice}, or try later."
            raise Overloaded(message, retry_seconds=self._seconds_until_free(self._used + size - most))
        self._used += size
        try:
            yield
        finally:
            self._used -= size

    def keep(self, content: bytes, format: str) -> str:
        """Keeps a file, for which room has been reserved, and returns its path on the server."""
        name = f"{secrets.token_urlsafe(32)}.{format}"
        self._files[name] = _Kept(content, time.monotonic() + LIFE_SECONDS)
        self._used += len(content)
        asyncio.get_running_loop().call_later(LIFE_SECONDS, self._drop, name)
        return FOLDER + name

    def own(self, name: str) -> bytes | None:
        return self._files[name].content if name in self._files else None

    async def find(self, name: str) -> bytes | None:
        """The file of this name, whichever gateway has it."""
        if not NAME.fullmatch(name):
            return None
        return self.own(name) or (await self._peers(name) if self._peers else None)

    async def behind(self, url: str) -> bytes | None:
        """The file behind a URL, if that is one of this server's links."""
        return await self.find(url.strip().rpartition(FOLDER)[2]) if len(url) <= LONGEST_LINK else None

    def _drop(self, name: str) -> None:
        self._used -= len(self._files.pop(name).content)

    def _seconds_until_free(self, size: int) -> float | None:
        for kept in self._files.values():
            size -= len(kept.content)
            if size <= 0:
                return kept.expires_at - time.monotonic()
        return None
