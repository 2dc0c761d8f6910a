"""The items of a session's conversation, and the events that tell of their changes."""

from collections.abc import Awaitable, Callable
from typing import Any

from baton.errors import BadRequest
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.script import Script
from baton.server.routes.items import Item, Part, new_id

Emit = Callable[..., Awaitable[None]]
"""Sends the client an event of a type, with the keyword arguments as its fields."""


def shown(item: Item) -> dict[str, Any]:
    return {"object": "realtime.item", **item.model_dump(exclude_none=True)}


def only_part(item: Item) -> Part:
    """The part of a message that the server has made."""
    assert isinstance(item.content, list)
    return item.content[0]


class Conversation:
    def __init__(self, connection: RequestContext, emit: Emit) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []
        self.scripts: dict[str | None, Script] = {}  # of the spoken answers, by their items' ids
        self._connection, self._emit = connection, emit

    def find(self, item_id: str | None, param: str = "item_id") -> Item:
        for item in reversed(self.items):
            if item.id == item_id:
                return item
        raise BadRequest(f"{param}: the conversation has no such item", param, "item_not_found")

    def id_before(self, item: Item) -> str | None:
        """The id of the item before this one, or of the last if this one is not in the conversation."""
        place = next((index for index, one in enumerate(self.items) if one is item), len(self.items))
        return self.items[place - 1].id if place else None

    def insert(self, item: Item, after: str | None = None) -> None:
        """Puts an item after the one with that id, first for "root", and by default last."""
        self._connection.check("item", len(self.items) + 1, "message_parts")
        if any(one.id == item.id for one in self.items):
            raise BadRequest("item.id: the conversation has an item of this id already", "item.id")
        if after is None:
            self.items.append(item)
        else:
            self.items.insert(
                0 if after == "root" else self.items.index(self.find(after, "previous_item_id")) + 1, item
            )

    async def announce(self, step: str, item: Item) -> None:
        await self._emit(f"conversation.item.{step}", previous_item_id=self.id_before(item), item=shown(item))

    def delete(self, item_id: str) -> None:
        self.items.remove(self.find(item_id))
        self.scripts.pop(item_id, None)

    def truncate(self, item_id: str, seconds: float) -> None:
        """Keeps of a spoken answer only the words that its listener has heard by then."""
        item = self.find(item_id)
        if not (script := self.scripts.get(item_id)):
            raise BadRequest("item_id: only an answer that this server has spoken can be truncated", "item_id")
        only_part(item).transcript = script.heard_by(seconds)
