"""Checks what a user wrote against a pydantic model, and words the first mistake."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ValidationError
from pydantic_core import ErrorDetails

from baton.errors import BadRequest

Schema = TypeVar("Schema", bound=BaseModel)


def _check_interval(interval: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= interval[0] <= interval[1] <= 1:
        raise ValueError("expected [low, high] with 0 <= low <= high <= 1")
    return interval


Interval = Annotated[tuple[float, float], AfterValidator(_check_interval)]


def first_mistake(error: ValidationError, schema: type[BaseModel] | None = None) -> tuple[str, str]:
    """The dotted name of the first wrong field, and what is wrong with it. A mistyped key comes first."""
    mistake = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    place, reason = mistake["loc"], mistake["msg"].removeprefix("Value error, ")
    if mistake["type"] == "extra_forbidden":
        reason = "not a known option" + did_you_mean(str(place[-1]), _keys_at(schema, place[:-1]))
    return ".".join(map(str, place)), reason


def did_you_mean(word: str, known: Collection[str]) -> str:
    """A hint to append to the message that `word` is not known: the closest match, or else a short list of all."""
    if close := get_close_matches(word.lower().replace("-", "_"), known, 1, cutoff=0.5):
        return f"; did you mean {close[0]}?"
    return f"; there are: {', '.join(known)}" if 0 < len(known) <= 20 else ""


def _keys_at(schema: Any, place: Sequence[int | str]) -> list[str]:
    """The field names of the model that is nested in `schema` at an error's location."""
    for step in place:
        if field := getattr(schema, "model_fields", {}).get(step):
            schema = [field.annotation, *get_args(field.annotation)][-1]
    return list(getattr(schema, "model_fields", ()))


def parse_fields(schema: type[Schema], fields: Mapping[str, Any]) -> Schema:
    """Reads a request's fields. A null counts as not given."""
    try:
        return schema.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        name, reason = _mistake_in(fields, error)
        raise BadRequest(f"{name}: {reason}" if name else reason, param=name.split(".")[0] or None) from None


def _mistake_in(fields: Mapping[str, Any], error: ValidationError) -> tuple[str, str]:
    """The first wrong field's place and mistake. Of a field's several forms, it judges by the one that was sent."""
    mistakes = [(_place_in(fields, one), one) for one in error.errors()]
    rivals = [pair for pair in mistakes if pair[0][:1] == mistakes[0][0][:1] and pair[0] != pair[1]["loc"]]
    is_union = mistakes[0] in rivals
    place, mistake = max(rivals, key=lambda pair: _fit(*pair)) if is_union else mistakes[0]
    return ".".join(map(str, place)), mistake["msg"].removeprefix("Value error, ")


def _place_in(given: Any, mistake: ErrorDetails) -> tuple[int | str, ...]:
    """A mistake's location, without the names that pydantic gives to a field's forms."""
    place = []
    for index, step in enumerate(mistake["loc"]):
        is_missing = mistake["type"] == "missing" and index == len(mistake["loc"]) - 1
        is_key = isinstance(given, Mapping) and step in given
        is_index = isinstance(given, list) and isinstance(step, int) and step < len(given)
        if is_key or is_index:
            given = given[step]
        elif index and not is_missing:
            continue
        place.append(step)
    return tuple(place)


def _fit(place: tuple[int | str, ...], mistake: ErrorDetails) -> tuple[int, bool]:
    """How well a form fitted: how deep its mistake lies, and whether the value was at least of its kind."""
    return len(place), not mistake["type"].endswith(("_type", "literal_error"))
