"""Checks what a user wrote against a pydantic model, and words the first mistake."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ValidationError

from baton.errors import BadRequest

Schema = TypeVar("Schema", bound=BaseModel)


def _check_interval(interval: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= interval[0] <= interval[1] <= 1:
        raise ValueError("expected [low, high] with 0 <= low <= high <= 1")
    return interval


Interval = Annotated[tuple[float, float], AfterValidator(_check_interval)]


def first_mistake(error: ValidationError) -> tuple[str, str]:
    """The dotted name of the first wrong field, and what is wrong with it."""
    mistake = error.errors()[0]
    reason = "not a known option" if mistake["type"] == "extra_forbidden" else mistake["msg"]
    return ".".join(map(str, mistake["loc"])), reason.removeprefix("Value error, ")


def parse_fields(schema: type[Schema], fields: Mapping[str, Any]) -> Schema:
    """Reads a request's fields. A null counts as not given."""
    try:
        return schema.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        name, reason = first_mistake(error)
        raise BadRequest(f"{name}: {reason}" if name else reason, param=name.split(".")[0] or None) from None
