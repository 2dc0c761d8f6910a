"""Streams of `/v1/responses`, checked against OpenAI's types."""

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(ResponseStreamEvent)


def whole(server, **fields):
    response = server.client.responses.create(**fields)
    return Response.model_validate(response.to_dict())


def streamed(server, **fields):
    """The events, and the response in the last."""
    events = [EVENT.validate_python(event.to_dict()) for event in server.client.responses.create(**fields, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    return events, response


def joined(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")
