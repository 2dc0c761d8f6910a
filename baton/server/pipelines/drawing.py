"""The way of a request for images, whichever route it came by: plan, write, draw."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from baton.errors import ApiError, Interrupted
from baton.models.family import Drawing, DrawRequest, Generation, Turn
from baton.server.media.pictures import encode_image
from baton.server.pipelines.catalog import OPENAI_NAME, check_context
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.thought import ThoughtSplitter
from baton.server.routes.bodies import Fields
from baton.server.schemas import DrawBody, pick_seeds
from baton.server.unread import IN_ANY_DRAWING, refuse_unread
from baton.stages.messages import DrawOrder, Picture

STRIDES = {"low": 5, "medium": 3, "high": 1}


@dataclass(frozen=True)
class EncodedImage:
    index: int
    is_preview: bool
    base64: str


class DrawingPipeline:
    """One request's images. `thought`, `timings` and the token counts are complete once `run` has ended."""

    def __init__(self, visit: RequestContext, body: DrawBody, seeds: tuple[int, ...], plan: Drawing) -> None:
        self._visit, self.model, self.body, self.seeds, self.plan = visit, visit.model, body, seeds, plan
        self.thinks = any(generation.is_text for generation in plan.generations)
        self.size, self.thought, self.timings = plan.scaled_to or plan.size, "", visit.timings
        is_draft = body.quality in STRIDES and self.model.config.stages.diffusion.forecasting
        self.quality = body.quality if is_draft else "high"
        self._key = plan.inputs.key
        self._written: list[list[int]] = [[] for _ in plan.generations]

    @classmethod
    async def of(
        cls, visit: RequestContext, body: DrawBody, turns: Sequence[Turn], fields: Fields
    ) -> "DrawingPipeline":
        refuse_unread(fields, IN_ANY_DRAWING)
        visit.check("n", body.n, "images")
        visit.check("negative_prompt", len(str(fields.get("negative_prompt", ""))), "image_prompt_characters")
        model, seeds = visit.model, pick_seeds(body.seed, body.n)
        # Whoever names one of OpenAI's models asks for one of its sizes, and does not know this model's.
        request = DrawRequest(turns, body.wish, seeds, fields, bool(OPENAI_NAME.fullmatch(body.model or "")))
        plan = await asyncio.to_thread(model.family.plan_drawing, request)
        # The engine samples one token after any prompt, even one that is only exported.
        what = "The context, with all that the model may write, needs" if plan.generations else "The context needs"
        check_context(model, plan.longest_context + 1, what)
        visit.check("num_inference_steps", plan.steps, "steps")
        visit.weigh(body.n * (plan.tokens_per_image * plan.steps + plan.longest_context))
        return cls(visit, body, seeds, plan)

    @property
    def input_tokens(self) -> int:
        return len(self.plan.inputs)

    @property
    def output_tokens(self) -> int:
        return sum(map(len, self._written)) + self.body.n * self.plan.tokens_per_image

    async def run(self, previews: int = 0, shows_thought: bool = False) -> AsyncGenerator[str | EncodedImage, None]:
        """The pieces of the thought if it is shown, then the images as they come."""
        began = time.monotonic()
        async with aclosing(self._write_all(shows_thought)) as pieces:
            async for piece in pieces:
                yield piece
        self.timings.add({"generate": time.monotonic() - began} if self.plan.generations else {})
        async with aclosing(self._draw(previews)) as pictures:
            async for picture in pictures:
                encoding = (picture.pixels, self.body.output_format, self.body.output_compression, self.plan.scaled_to)
                yield EncodedImage(picture.index, picture.is_preview, await asyncio.to_thread(encode_image, *encoding))

    async def finish(self) -> list[EncodedImage]:
        async with aclosing(self.run()) as outputs:
            images = [output async for output in outputs if isinstance(output, EncodedImage)]
        return sorted(images, key=lambda image: image.index)

    async def _draw(self, previews: int) -> AsyncGenerator[Picture, None]:
        """A retry draws all again, and what has been passed on is dropped."""
        salt, stride = self._visit.salt, STRIDES[self.quality]
        contexts = tuple(tuple(prompt.salted(salt) for prompt in some) for some in self.plan.contexts(self._written))
        order = DrawOrder(contexts, self.plan.size, self.plan.settings, self.seeds, self._key, previews, stride)
        missing, shown = set(range(len(self.seeds))), 0
        async with aclosing(self._visit.stream("diffusion", "draw", lambda: order, resumes=True)) as pictures:
            async for picture in pictures:
                if picture.is_preview and picture.step > shown:
                    shown = picture.step
                    self._visit.mark_first("preview")
                    yield picture
                elif not picture.is_preview and picture.index in missing:
                    missing.remove(picture.index)
                    if not missing:
                        self.timings.add(picture.seconds, picture.transfer_bytes)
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
        """All the text that is written before a drawing is its thought, inside the tags or not.

        A retry writes it again from its seed, and only what goes beyond the part that was shown is emitted.
        """
        splitter, thought, shown = ThoughtSplitter(), "", ""

        def anew() -> Generation:
            nonlocal splitter, thought
            splitter, thought, ids[:] = ThoughtSplitter(), "", []
            return generation.salted(self._visit.salt)

        def add(text: str, is_last: bool) -> None:
            nonlocal thought, shown
            thought += "".join(splitter.feed(text, is_last))
            if emit and thought.startswith(shown):
                emit(thought[len(shown) :])
                shown = thought
            elif emit and (is_last or not shown.startswith(thought)):
                raise Interrupted("A replica was lost, and another did not have the same thought. Try again.")

        async with aclosing(self._visit.stream("ar", "generate", anew, self._key, resumes=True)) as written:
            async for tokens in written:
                ids += tokens.ids
                add(tokens.text, is_last=False)
        add("", is_last=True)
        self.thought += thought
