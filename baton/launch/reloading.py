"""What a new configuration may change in a running server."""

from baton.config import Config, ModelConfig
from baton.errors import StartError

RELOADED = (
    *("models", "api_key", "api_keys", "no_auth", "allowed_hosts", "public_url"),
    *("limits", "media", "drain_seconds", "check"),
)
READ_BY_THE_GATEWAY = ("aliases", "dialect", "queue", "optional")  # of a model, whose replicas can stay as they are


def check_change(old: Config, new: Config) -> None:
    """Raises if a running server cannot take this change, or should not."""
    for name in Config.model_fields:
        if name not in RELOADED and getattr(old, name) != getattr(new, name):
            raise StartError(f"{name} changes only with a restart")
    if old.keys and not (new.keys or new.no_auth):
        raise StartError("It has no key, and would open the server to everyone. If that is meant, set no_auth: true")


def has_same_replicas(old: ModelConfig, new: ModelConfig) -> bool:
    return with_gateway_settings(old, new) == new


def with_gateway_settings(model: ModelConfig, of: ModelConfig) -> ModelConfig:
    return model.model_copy(update={name: getattr(of, name) for name in READ_BY_THE_GATEWAY})
