"""An alias's defaults under a request. What the request says wins, under whichever of its names."""

from collections.abc import Iterator, Sequence

from pydantic import AliasChoices, BaseModel

from baton.models.family import Family
from baton.models.speech import OPENAI_VOICES
from baton.server.pipelines.catalog import Catalog
from baton.server.routes.bodies import flatten
from baton.server.schemas import ChatBody, DrawBody, Fields, SpeechBody

Spellings = Sequence[set[str]]
"""The ways to say one thing. Each is the fields that say it together."""

SIZE: Spellings = [{"size"}, {"width", "height"}, {"image_config"}]
THINKING: Spellings = [{"think"}, {"reasoning_effort"}, {"enable_thinking"}]
VOICE: Spellings = [{"voice", "speaker"}, {"ref_audio"}]
TEMPLATE_OPTIONS = "chat_template_kwargs"  # where `enable_thinking` stands


def under_alias(catalog: Catalog, fields: Fields) -> Fields:
    """The fields, over the defaults of the alias that they name, if they name one."""
    for model in catalog.models:
        if isinstance(name := fields.get("model"), str) and (defaults := model.config.aliases.get(name)):
            return with_defaults(fields, flatten(defaults), model.family)
    return fields


def with_defaults(fields: Fields, defaults: Fields, family: Family) -> Fields:
    said = _said(fields)
    overruled = _other_spellings(SIZE, said) | _other_spellings(THINKING, said) | _other_spellings(VOICE, said)
    if said & VOICE[0]:  # the alias's language is that of its own voice
        overruled.add("language")
    schemas: list[type[BaseModel] | None] = [ChatBody, DrawBody, SpeechBody, family.draw_fields]
    for schema in filter(None, schemas):
        for spellings in _synonyms(schema):
            overruled |= _other_spellings(spellings, set(fields))
    kept = {name: value for name, value in defaults.items() if name not in overruled}
    if isinstance(options := kept.get(TEMPLATE_OPTIONS), dict):
        kept[TEMPLATE_OPTIONS] = {name: value for name, value in options.items() if name not in overruled}
    if isinstance(asked := fields.get("audio"), dict) and isinstance(usual := kept.get("audio"), dict):
        fields = {**fields, "audio": with_defaults(asked, usual, family)}
    return {**kept, **fields}


def _said(fields: Fields) -> set[str]:
    """The fields that state a wish. OpenAI's clients send a size and a voice even if their user has none."""
    said = set(fields)
    if fields.get("size") == "auto":
        said.remove("size")
    if str(fields.get("voice")).lower() in OPENAI_VOICES:
        said.remove("voice")
    if isinstance(options := fields.get(TEMPLATE_OPTIONS), dict) and "enable_thinking" in options:
        said.add("enable_thinking")
    return said


def _other_spellings(spellings: Spellings, said: set[str]) -> set[str]:
    if not any(spelling & said for spelling in spellings):
        return set()
    return {name for spelling in spellings if not spelling & said for name in spelling}


def _synonyms(schema: type[BaseModel]) -> Iterator[Spellings]:
    for field in schema.model_fields.values():
        if isinstance(field.validation_alias, AliasChoices):
            yield [{str(name)} for name in field.validation_alias.choices]
