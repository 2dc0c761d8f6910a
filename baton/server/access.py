"""Who may use the server: whoever has one of its keys or, if it has none, anyone but another site's web page.

A page can send requests to any address that its visitor can reach, and the browser names the page in `Origin`. A page
can also have its own domain lead to this server, and then that domain stands in `Host`.
"""

import hashlib
import secrets
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from baton.config import Config, KeyConfig, is_loopback
from baton.errors import Forbidden, Unauthorized

PRIVATE_DOMAINS = (".internal", ".local", ".svc")  # under which no stranger can register a name
KEY_PROTOCOL = "openai-insecure-api-key."


class Access:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._keys = config.named_keys
        self._allowed_hosts = {_host_name(host) for host in config.allowed_hosts}

    @property
    def has_keys(self) -> bool:
        return bool(self._keys)

    def admit(self, headers: Headers, needs_key: bool) -> KeyConfig | None:
        """Raises, or returns the request's key if it has one of the server's."""
        if not self._keys:
            self._check_host(headers)
            self._check_origin(headers)
            return None
        scheme, _, given = headers.get("authorization", _from_subprotocol(headers)).partition(" ")
        # Every key is compared, so the time taken does not tell which one matched.
        matches = [one for one in self._keys if secrets.compare_digest(given.encode("latin-1"), one.key.encode())]
        if scheme.lower() == "bearer" and matches:
            return matches[0]
        if needs_key:
            raise Unauthorized("Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        return None

    def _check_host(self, headers: Headers) -> None:
        name = _host_name(headers.get("host", "localhost"))
        if is_loopback(name) or {name, "*"} & self._allowed_hosts:
            return
        if _is_from_a_browser(headers):
            is_allowed = self._config.no_auth and _is_address(name)
        else:
            is_private = _is_address(name) or "." not in name or name.endswith(PRIVATE_DOMAINS)
            is_allowed = self._config.no_auth or is_private
        if not is_allowed:
            raise Forbidden(
                f"This server has no key, and does not answer as {name!r}. Add it to allowed_hosts, or set a key.",
                code="host_not_allowed",
            )

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None or {origin, "*"} & set(self._config.cors_origins):
            return
        authority = origin.partition("://")[2]
        is_own = authority.lower() == headers.get("host", "").lower()
        # A proxy may have put its own address in `Host`.
        is_proxied = _host_name(authority) in self._allowed_hosts and not is_loopback(_host_name(authority))
        if not (authority and (is_own or is_proxied)):
            raise Forbidden(
                f"This server has no key, and takes no requests from pages of {origin!r}. "
                "Add that origin to cors_origins, or set a key.",
                code="origin_not_allowed",
            )


def salt_of(key: KeyConfig) -> str:
    """What keeps the caches of one key apart from all others."""
    return hashlib.sha256(f"salt {key.key}".encode()).hexdigest()


def _from_subprotocol(headers: Headers) -> str:
    """The authorization of a browser's WebSocket, which can set no header but its list of protocols."""
    offered = (one.strip() for one in headers.get("sec-websocket-protocol", "").split(","))
    return next((f"Bearer {one.removeprefix(KEY_PROTOCOL)}" for one in offered if one.startswith(KEY_PROTOCOL)), "")


def _host_name(authority: str) -> str:
    """The host of `host:port`, in lower case. What cannot be parsed stays as it is."""
    try:
        return (urlsplit(f"//{authority}").hostname or authority).removesuffix(".")
    except ValueError:
        return authority


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _is_from_a_browser(headers: Headers) -> bool:
    agent = headers.get("user-agent", "")
    return "origin" in headers or "referer" in headers or (agent.startswith("Mozilla/") and "PowerShell/" not in agent)
