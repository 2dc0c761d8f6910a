"""Gets the bytes of a request's media, whichever route it came by: an upload, or a data:, http(s) or file: URL."""

import asyncio
import base64
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from baton.config import Config
from baton.errors import BadRequest
from baton.server.media.data_urls import decode_data_url

Address = IPv4Address | IPv6Address
Resolver = Callable[[str], Awaitable[Sequence[str]]]
Hold = Callable[[int], object]
"""Counts some more bytes against the gateway's memory, and raises if there is no room."""

HEADERS = {"user-agent": "baton", "accept": "*/*", "accept-encoding": "identity"}
NAT64 = ip_network("64:ff9b::/96")
AZURE_HOST = ip_address("168.63.129.16")  # a cloud's metadata service at an address that looks public
CONNECT_SECONDS = 5


class _Refusal(Exception):
    """Why media cannot be had. `Fetcher.read` adds the name of the request's field."""


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


class Fetcher:
    def __init__(
        self, config: Config, resolver: Resolver = resolve, transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        self._media, self.limits, self._resolve = config.media, config.limits, resolver
        # Requests name an address, so a kept connection could serve a host for which it was not verified.
        self._transport = transport or httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    async def read(
        self, source: str | bytes, param: str, limit: int | None = None, hold: Hold = lambda _: None
    ) -> bytes:
        """The bytes of a source, up to `limit` or else a picture's. A download is held as it arrives."""
        limit = limit or self.limits.media_bytes
        try:
            if isinstance(source, bytes):
                data = source
            elif (url := source.strip())[:5].lower() == "data:":
                data = await asyncio.to_thread(_decode_data_url, url)
            elif url[:5].lower() == "file:":
                data = await asyncio.to_thread(self._read_file, url, limit)
            else:
                return await self._fetch(url, limit, hold)
            _check_size(len(data), limit)
        except _Refusal as refusal:
            raise BadRequest(f"{param}: {refusal}", param) from None
        hold(len(data))
        return data

    async def _fetch(self, url: str, limit: int, hold: Hold) -> bytes:
        try:
            async with asyncio.timeout(self.limits.fetch_seconds):
                return await self._download(httpx.URL(url), limit, hold)
        except TimeoutError:
            raise _Refusal(f"the URL was not fetched within {self.limits.fetch_seconds:g} seconds") from None
        except (httpx.InvalidURL, ValueError):
            raise _Refusal("expected a valid http, https or data: URL") from None
        except (httpx.HTTPError, OSError) as error:
            raise _Refusal(f"the URL could not be fetched: {str(error) or type(error).__name__}") from None

    def _read_file(self, url: str, limit: int) -> bytes:
        try:
            path = Path(unquote(urlsplit(url).path)).resolve()
            if not any(path.is_relative_to(folder.resolve()) for folder in self._media.allowed_folders):
                raise _Refusal("a file: URL must lie in one of the server's media.allowed_folders")
            if not path.is_file():
                raise _Refusal("there is no such file")
            with path.open("rb") as file:
                return file.read(limit + 1)
        except (OSError, ValueError, RuntimeError):  # the last is a loop of links
            raise _Refusal("the file: URL cannot be read") from None

    async def _download(self, url: httpx.URL, limit: int, hold: Hold) -> bytes:
        for _ in range(self.limits.redirects + 1):
            async with aclosing(await self._dial(url)) as response:
                if not response.has_redirect_location:
                    return await _read_body(response, limit, hold)
                url = url.join(response.headers["location"])
        raise _Refusal(f"the URL redirects more than {self.limits.redirects} times")

    async def _dial(self, url: httpx.URL) -> httpx.Response:
        """Sends a GET to an address that it has checked, so that a second look-up cannot answer differently."""
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise ValueError
        host = url.raw_host.decode()
        addresses = list(dict.fromkeys(map(ip_address, await self._resolve(host))))
        if not all(map(self._is_allowed, addresses)):
            raise _Refusal(f"{url.host} is a private or local address, which is not in media.allowed_networks")
        headers = HEADERS | {"host": url.netloc.decode()}
        if url.userinfo:
            headers["authorization"] = f"Basic {base64.b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
        options: dict[str, Any] = {"sni_hostname": host, "timeout": {"connect": CONNECT_SECONDS}}
        failure: Exception = OSError("the host has no address")
        for address in addresses:
            try:
                request = httpx.Request("GET", url.copy_with(host=str(address)), headers=headers, extensions=options)
                return await self._transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                failure = error
        raise failure

    def _is_allowed(self, address: Address) -> bool:
        address = _unwrapped(address)
        if any(address in network for network in self._media.allowed_networks):
            return True
        is_special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
        return address.is_global and not is_special and address != AZURE_HOST


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, or else the address itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise _Refusal(f"the file is larger than the limit of {limit:,} bytes")


async def _read_body(response: httpx.Response, limit: int, hold: Hold) -> bytes:
    if response.status_code != 200:
        raise _Refusal(f"the URL's server answered with status {response.status_code}")
    if response.headers.get("content-encoding", "identity").lower() != "identity":
        raise _Refusal("the URL's server compressed the file, though it was asked not to")
    _check_size(int(response.headers.get("content-length", 0)), limit)
    pieces, size = [], 0
    async for piece in response.aiter_bytes():
        size += len(piece)
        _check_size(size, limit)
        hold(len(piece))
        pieces.append(piece)
    return await asyncio.to_thread(b"".join, pieces)


def _decode_data_url(url: str) -> bytes:
    try:
        return decode_data_url(url)
    except ValueError:
        raise _Refusal("the data: URL is not valid base64") from None
