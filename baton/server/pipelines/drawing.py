"""The way of a request for images, whichever route it came by: plan, write, draw."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from PIL.Image import Image

from baton.cluster.deployed import DeployedModel
from baton.errors import ApiError, BadRequest, Interrupted
from baton.models.family import DrawRequest, Generation, Turn
from baton.server.media.intake import check_count
from baton.server.media.pictures import encode_image, read_image, read_mask
from baton.server.pipelines import conversation
from baton.server.pipelines.catalog import OPENAI_NAME, check_context
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.length import check_length
from baton.server.pipelines.thought import ThoughtSplitter
from baton.server.schemas import DrawBody, EditBody, Fields, GenerationBody, MaskFields, Message, pick_seeds
from baton.server.unread import IN_ANY_DRAWING, MASKS, WITHOUT_INPAINTING, refuse_unread
from baton.stages.ar.client import ArClient, Tokens
from baton.stages.diffusion.client import DiffusionClient, DrawOrder, Picture
from baton.stages.diffusion.config import DiffusionConfig
from baton.tasks import gather
from baton.validation import parse_fields

STRIDES = {"low": 5, "medium": 3, "high": 1}


@dataclass(frozen=True)
class EncodedImage:
    index: int
    is_preview: bool
    base64: str


class DrawingPipeline:
    """One request's images. `thought`, the timings and the token counts are complete once `run` has ended."""

    def __init__(self, request: RequestContext, model: DeployedModel, body: DrawBody, fields: Fields) -> None:
        """Checks the request and takes its place in the queue. The two class methods also plan it."""
        self._request, self.model, self.body, self._fields = request, model, body, fields
        self._diffusion = model.client(DiffusionClient)
        request.admit(model, self._diffusion)
        refuse_unread(fields, IN_ANY_DRAWING if model.family.inpaints else IN_ANY_DRAWING | WITHOUT_INPAINTING)
        request.check("n", body.n, "images")
        request.check("negative_prompt", len(str(fields.get("negative_prompt", ""))), "image_prompt_characters")
        forecasts = any(isinstance(one, DiffusionConfig) and one.forecasting for one in model.sections.values())
        self.quality = body.quality if forecasts and body.quality in STRIDES else "high"
        self.seeds = pick_seeds(body.seed, body.n)
        self.thought, self._transfer_bytes = "", 0

    @classmethod
    async def from_prompt(
        cls, request: RequestContext, model: DeployedModel, body: GenerationBody, fields: Fields
    ) -> "DrawingPipeline":
        """A drawing from a prompt, and from the pictures of an edit."""
        drawing, sources = cls(request, model, body, fields), body.images if isinstance(body, EditBody) else []
        request.check("prompt", len(body.prompt), "image_prompt_characters")
        check_count(request.limits, len(sources), "images")
        images = await gather(
            read_image(request.media, source, "image", model.family.picture_size) for source in sources
        )
        await drawing._plan([Turn("user", [*images, body.prompt])], await drawing._read_mask())
        return drawing

    @classmethod
    async def from_chat(
        cls, request: RequestContext, model: DeployedModel, messages: Sequence[Message], fields: Fields
    ) -> "DrawingPipeline":
        """A drawing from a chat's newest turns with pictures: as many as the model can use and its context holds."""
        drawing = cls(request, model, parse_fields(DrawBody, fields), fields)
        messages = conversation.with_newest_pictures(messages, model.family.picture_turns)
        turns = await conversation.read_turns(messages, request.media, model.family)
        mask = await drawing._read_mask()
        while True:
            try:
                await drawing._plan(turns, mask)
                return drawing
            except BadRequest as error:
                fewer = conversation.without_oldest_pictures(turns)
                if error.code != "context_length_exceeded" or len(fewer) == len(turns):
                    raise
                turns = fewer

    async def _read_mask(self) -> Image | None:
        given = {name: self._fields[name] for name in MASKS if self._fields.get(name)}
        return await read_mask(self._request.media, parse_fields(MaskFields, given).mask) if given else None

    async def _plan(self, turns: Sequence[Turn], mask: Image | None) -> None:
        """Asks the family how the images are made, checks that, and queues its work."""
        texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
        await check_length(self._request, self.model, texts, "messages")
        # Whoever names one of OpenAI's models asks for one of its sizes, and does not know this model's.
        wants_native_size = bool(OPENAI_NAME.fullmatch(self.body.model or ""))
        asked = DrawRequest(
            turns, self.body.wish, self.seeds, self._fields, wants_native_size, mask, self._diffusion.facts
        )
        self.plan = plan = await asyncio.to_thread(self.model.family.plan_drawing, asked)
        # The engine samples one token after any prompt, even one that is only exported.
        what = "The context, with all that the model may write, needs" if plan.generations else "The context needs"
        check_context(self.model, plan.longest_context + 1, what)
        self._request.check("num_inference_steps", plan.steps, "steps")
        work = self.body.n * (plan.tokens_per_image * plan.steps + plan.longest_context)
        await self._request.add_work(self.model, self._diffusion, work)
        self.size, self._key = plan.scaled_to or plan.size, plan.inputs.key
        self.edits = bool(asked.pictures)
        self.thinks = any(generation.is_text for generation in plan.generations)
        self._written: list[list[int]] = [[] for _ in plan.generations]

    def timings(self) -> dict[str, float]:
        return self._request.timings() | ({"transfer_bytes": self._transfer_bytes} if self._transfer_bytes else {})

    @property
    def input_tokens(self) -> int:
        return len(self.plan.inputs)

    @property
    def output_tokens(self) -> int:
        return sum(map(len, self._written)) + self.body.n * self.plan.tokens_per_image

    async def run(self, previews: int = 0, shows_thought: bool = False) -> AsyncGenerator[str | EncodedImage, None]:
        """Yields the pieces of the thought if it is shown, and then the previews and images as they come."""
        began = time.monotonic()
        self._request.usage["input_tokens"] += self.input_tokens
        async with aclosing(self._write_all(shows_thought)) as pieces:
            async for piece in pieces:
                yield piece
        if self.plan.generations:
            self._request.add_phases({"generate": time.monotonic() - began})
            self._request.usage["output_tokens"] += sum(map(len, self._written))
        async with aclosing(self._draw(previews)) as pictures:
            async for picture in pictures:
                encoding = (picture.pixels, self.body.output_format, self.body.output_compression, self.plan.scaled_to)
                yield EncodedImage(picture.index, picture.is_preview, await asyncio.to_thread(encode_image, *encoding))

    async def finish(self) -> list[EncodedImage]:
        """Runs to the end, and returns the images in the order of their seeds."""
        async with aclosing(self.run()) as outputs:
            images = [output async for output in outputs if isinstance(output, EncodedImage)]
        return sorted(images, key=lambda image: image.index)

    async def _draw(self, previews: int) -> AsyncGenerator[Picture, None]:
        """Yields each preview and image once. A retry draws them all again, and what has been passed on is dropped."""
        salt, stride = self._request.salt, STRIDES[self.quality]
        contexts = tuple(tuple(prompt.salted(salt) for prompt in some) for some in self.plan.contexts(self._written))
        order = DrawOrder(contexts, self.plan.size, self.plan.settings, self.seeds, self._key, previews, stride)
        missing, shown = set(range(len(self.seeds))), 0
        async with aclosing(self._request.with_retries(lambda: self._diffusion.draw(order), resumes=True)) as pictures:
            async for picture in pictures:
                if picture.is_preview and picture.step > shown:
                    shown = picture.step
                    self._request.mark_first("preview")
                    yield picture
                elif not picture.is_preview and picture.index in missing:
                    missing.remove(picture.index)
                    self._request.usage.update(images=1, output_tokens=self.plan.tokens_per_image)
                    if not missing:
                        self._request.add_phases(picture.seconds)
                        self._transfer_bytes = picture.transfer_bytes
                    yield picture
                    if not missing:
                        return
        raise ApiError("The diffusion stage ended without all the images.")

    async def _write_all(self, shows_thought: bool) -> AsyncGenerator[str, None]:
        """Runs the generations side by side, and yields the thought. No diffusion replica is occupied meanwhile."""
        news: asyncio.Queue[str | asyncio.Task[None]] = asyncio.Queue()
        pairs = zip(self.plan.generations, self._written, strict=True)
        emit = news.put_nowait if shows_thought else None
        tasks = {asyncio.create_task(self._write(generation, ids, emit)) for generation, ids in pairs}
        for task in tasks:
            task.add_done_callback(news.put_nowait)
        try:
            while tasks:
                if isinstance(item := await news.get(), asyncio.Task):
                    tasks.remove(item)
                    item.result()
                elif item:
                    yield item
        finally:
            for task in tasks:
                task.cancel()

    async def _write(self, generation: Generation, ids: list[int], emit: Callable[[str], object] | None) -> None:
        """Runs one generation into `ids`. All the text that it writes is the thought, inside the tags or not.

        A retry writes it again from its seed, and only what goes beyond the part that was shown is emitted.
        """
        splitter, thought, shown = ThoughtSplitter(), "", ""

        def start_anew() -> AsyncGenerator[Tokens, None]:
            nonlocal splitter, thought
            splitter, thought, ids[:] = ThoughtSplitter(), "", []
            return self.model.client(ArClient).generate(generation.salted(self._request.salt), self._key)

        def add(text: str, is_last: bool) -> None:
            nonlocal thought, shown
            thought += "".join(splitter.feed(text, is_last))
            if emit and thought.startswith(shown):
                emit(thought[len(shown) :])
                shown = thought
            elif emit and (is_last or not shown.startswith(thought)):
                raise Interrupted("A replica was lost, and another did not have the same thought. Try again.")

        async with aclosing(self._request.with_retries(start_anew, resumes=True)) as written:
            async for tokens in written:
                ids += tokens.ids
                add(tokens.text, is_last=False)
        add("", is_last=True)
        self.thought += thought
