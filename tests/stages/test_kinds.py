import inspect
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import get_type_hints

import pytest

from baton.models.family import Family
from baton.stages.kinds import all_kinds, kinds_of


def family(**attributes):
    return type("Declared", (Family,), {"recognises": None, **attributes})(SimpleNamespace())


@pytest.mark.parametrize(
    ("attributes", "stages"),
    [
        ({}, {"ar": "engine_tasks"}),
        ({"painter": "a:B"}, {"ar": "engine_tasks", "diffusion": "painter"}),
        ({"painter": "a:B", "chats": False}, {"ar": "engine_tasks", "diffusion": "painter"}),
        ({"vocoder": "a:B", "chats": False}, {"ar": "engine_tasks", "acoustic": "vocoder"}),
        ({"synthesiser": "a:B"}, {"acoustic": "synthesiser"}),
    ],
)
def test_a_family_has_the_stages_that_it_declares_after_those_that_they_call(attributes, stages):
    assert [(stage, kind.attribute) for stage, kind in kinds_of(family(**attributes)).items()] == list(stages.items())


@pytest.mark.parametrize("kind", all_kinds(), ids=lambda kind: kind.attribute)
def test_a_client_sends_and_expects_the_types_that_its_replica_takes_and_gives(kind):
    """mypy checks each side of the hop through Ray, and this checks that they agree."""
    replica = resolve_name(kind.replica)
    methods = [name for name, one in vars(kind.client).items() if inspect.isfunction(one)]
    assert methods
    for name in set(methods) - {"connect", "cancel_export_at"}:
        answered = get_type_hints(getattr(replica, name))
        assert answered.items() <= get_type_hints(getattr(kind.client, name)).items(), name
