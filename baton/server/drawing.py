"""The way of a request for images, whichever route it came by: plan, think, draw."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from baton.errors import ApiError, BadRequest
from baton.models.family import Drawing, DrawRequest, Part
from baton.server.bodies import Fields
from baton.server.catalog import check_context
from baton.server.media import encode_image
from baton.server.schemas import UNSUPPORTED, DrawBody, pick_seed
from baton.server.thought import ThoughtSplitter
from baton.stages.deploy import DeployedModel
from baton.stages.messages import DrawOrder


@dataclass(frozen=True)
class EncodedImage:
    index: int
    is_preview: bool
    base64: str


class Commission:
    """One request's images. `thought` and the token counts are complete once `run` has ended."""

    def __init__(self, model: DeployedModel, body: DrawBody, seed: int, plan: Drawing) -> None:
        self.model, self.body, self.seed, self.plan = model, body, seed, plan
        self.thought = ""
        self._thought_ids: list[int] = []

    @classmethod
    async def of(cls, model: DeployedModel, body: DrawBody, parts: Sequence[Part], fields: Fields) -> "Commission":
        for name in UNSUPPORTED:
            if name in fields:
                raise BadRequest(f"{name} is not supported, and the image would not be what you asked for", name)
        seed = pick_seed(body.seed)
        plan = await asyncio.to_thread(model.family.plan_drawing, DrawRequest(parts, body.wish, seed, fields))
        # The engine samples one token after any prompt, even one that is only exported.
        what = "The context, with the longest thought allowed, needs" if plan.thought else "The context needs"
        check_context(model, plan.longest_context + 1, what)
        return cls(model, body, seed, plan)

    @property
    def input_tokens(self) -> int:
        return len(self.plan.inputs)

    @property
    def output_tokens(self) -> int:
        return len(self._thought_ids) + self.body.n * self.plan.tokens_per_image

    async def run(self, previews: int = 0) -> AsyncGenerator[str | EncodedImage, None]:
        """The pieces of the thought, then the images as they come."""
        if self.plan.thought:
            async with aclosing(self._think()) as pieces:
                async for piece in pieces:
                    if piece:
                        self.thought += piece
                        yield piece
        seeds = tuple(range(self.seed, self.seed + self.body.n))
        order = DrawOrder(self.plan.contexts(self._thought_ids), self.plan.size, self.plan.settings, seeds, previews)
        missing = len(seeds)
        async with aclosing(self.model.stages["diffusion"].stream("draw", order)) as pictures:
            async for picture in pictures:
                missing -= not picture.is_preview
                encoding = (picture.pixels, self.body.output_format, self.body.output_compression)
                yield EncodedImage(picture.index, picture.is_preview, await asyncio.to_thread(encode_image, *encoding))
        if missing:
            raise ApiError("The diffusion stage ended without all the images.")

    async def finish(self) -> list[EncodedImage]:
        async with aclosing(self.run()) as outputs:
            images = [output async for output in outputs if isinstance(output, EncodedImage)]
        return sorted(images, key=lambda image: image.index)

    async def _think(self) -> AsyncGenerator[str, None]:
        """All that is written before a drawing is its thought, inside the tags or not."""
        splitter = ThoughtSplitter()
        async with aclosing(self.model.stages["ar"].stream("generate", self.plan.thought)) as written:
            async for tokens in written:
                self._thought_ids += tokens.ids
                yield "".join(splitter.feed(tokens.text))
        yield "".join(splitter.feed("", is_last=True))
