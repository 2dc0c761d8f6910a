"""The key that a server makes for itself if other machines can reach it and it was given none."""

import secrets
from collections.abc import Callable

from baton.config import Config, is_loopback


def new_key() -> str:
    return f"baton-{secrets.token_hex(24)}"


def with_a_key(config: Config, host: str, spare_key: str, say: Callable[[str], None]) -> Config:
    """The configuration for a server that listens on `host`, with `spare_key` if it needs one."""
    if config.published_at:
        host = config.published_at.rpartition(":")[0]
    if config.keys or config.no_auth or is_loopback(host):
        return config
    say("  Other machines can reach this server, so it has made a key. Choose one with --api-key, or give --no-auth")
    say(f"  export BATON_API_KEY={spare_key}")
    return config.model_copy(update={"api_key": spare_key})
