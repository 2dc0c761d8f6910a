"""How a request to BAGEL becomes prompts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from PIL.Image import Image

from baton.models.bagel import layouts
from baton.models.bagel.fields import DrawFields
from baton.models.bagel.names import AR_ONLY, DIFFUSION_ONLY, FOR_EDITING, MODEL, QUANTISED
from baton.models.bagel.resize import fit_for_vae, fit_for_vit, size_for_vae
from baton.models.bagel.segments import VAE, VIT, Segments
from baton.models.bagel.settings import Settings
from baton.models.bagel.sizes import Sizes
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand, vae_peak, with_decoder
from baton.models.family import (
    ChatPlan,
    Drawing,
    DrawRequest,
    EngineOptions,
    Family,
    Generation,
    Options,
    Part,
    Reasoning,
    Turn,
)
from baton.models.prompt import Prompt
from baton.models.size import Size, SizeWish
from baton.models.workloads import Workloads
from baton.validation import parse_fields

# The model was trained on these exact strings, with the space before each newline.
THINK_TO_ANSWER = (
    "You should first think about the reasoning process in the mind and then provide the user with the answer. \n"
    "The reasoning process is enclosed within <think> </think> tags, i.e. "
    "<think> reasoning process here </think> answer here"
)
THINK_TO_DRAW = (
    "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, i.e. "
    "<think> planning process here </think> image here"
)
TEXT_ROOM = 1240  # tokens beside the picture of an edit: for the instruction, and a thought of the default 1,000
PICTURE_TURNS = 2  # at 9,000 tokens each; so an edit can be told to go back to the picture before
WORKLOAD = "baton.models.bagel.workload"
CHAT_DEFAULTS = {
    "temperature": 0,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}


class BagelOptions(Options):
    """What a configuration file may set under a BAGEL model's `options`."""

    editing: bool = True  # without it, the `ar` stage holds half the weights
    # Draw small sizes at the size that the model was tuned at, and scale them down. By default, under OpenAI's names.
    native_size: bool | None = None


class Bagel(Family):
    title = "BAGEL"
    options: BagelOptions = BagelOptions()
    engine_classes: ClassVar[Mapping[str, str]] = {"BatonBagel": "baton.models.bagel.ar.model:BagelForCausalLM"}
    painter = "baton.models.bagel.painter:BagelPainter"
    builds_chat_prompts = True
    draw_fields = DrawFields
    workloads = Workloads(
        steps={"denoise": f"{WORKLOAD}:denoising_step", "denoise-edit": f"{WORKLOAD}:editing_step"},
        in_int8={"denoise-int8": f"{WORKLOAD}:denoising_step"},
        prefill_flops=f"{WORKLOAD}:prefill_flops",
        whole={"bagel-512": f"{WORKLOAD}:small_image", "bagel-1024": f"{WORKLOAD}:large_image"},
        widen=f"{WORKLOAD}:widen",
        unbatch=f"{WORKLOAD}:unbatch",
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        layouts.check_vae(checkpoint)
        self.sizes = Sizes.read(checkpoint.config, checkpoint.shapes)
        self.segments = Segments(checkpoint)
        self.chats = checkpoint.config.get("writes_text", True)
        self.picture_turns = checkpoint.config.get("picture_turns", PICTURE_TURNS)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") == "bagel"

    @classmethod
    def repairs(cls, checkpoint: Checkpoint, weight_files: Collection[str]) -> Mapping[str, str | None]:
        return layouts.repairs(checkpoint, weight_files)

    @property
    def edits(self) -> bool:
        return self.options.editing

    @property
    def can_share_weights(self) -> bool:
        return True

    def demand(self, stage: str) -> Demand:
        latent = self.sizes.latent
        vae_tokens, vit_tokens = self._longest_segments
        context = vit_tokens + TEXT_ROOM
        if self.edits:
            context += vae_tokens
        demand = replace(super().demand("ar"), quantised=QUANTISED, least_context=context)
        if stage == "diffusion":
            unread = f"{AR_ONLY}|{MODEL}.embed_tokens"
            demand = replace(demand, unread=unread, least_pass=3 * vae_tokens)  # an edit has three branches
            return with_decoder(demand, latent.vae, latent.longest)
        demand = replace(demand, least_pass=max(vae_tokens, vit_tokens))
        if self.edits:
            peak = vae_peak(latent.vae, latent.longest**2, decodes=False)
            return replace(demand, unread=DIFFUSION_ONLY, vae_peak=peak)
        return replace(demand, unread=f"{DIFFUSION_ONLY}|{FOR_EDITING}")

    @property
    def _longest_segments(self) -> tuple[int, int]:
        """How many tokens the largest picture has, with its two markers, for the VAE and for the ViT."""
        return self.sizes.latent.side**2 + 2, self.sizes.vit.side**2 + 2

    def engine_options(self) -> EngineOptions:
        return EngineOptions(
            defaults={"max_num_batched_tokens": max(2048, 2 * max(self._longest_segments))},
            # Spans rule out FlashAttention 2 and 3. Next in vLLM's order is FlashInfer, which needs CUDA's compiler.
            gpu_defaults={"attention_config": {"backend": "TRITON_ATTN"}},
            required={
                "hf_overrides": {"architectures": ["BatonBagel"], "is_mm_prefix_lm": True, "editing": self.edits},
                # The checkpoint's own file adds a repetition penalty and a stop token that the authors do not use.
                "generation_config": str(Path(__file__).parent / "engine_defaults"),
                "disable_chunked_mm_input": True,
                # Only a prefill can hold tokens of the second expert, so a decode step has no branch to freeze.
                "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
                "mm_processor_cache_gb": 0,
            },
        )

    def picture_size(self, size: Size) -> Size:
        width, height = size_for_vae(size.width, size.height, self.sizes.latent)
        return Size(height, width)

    def plan_chat(self, turns: Sequence[Turn], fields: Mapping[str, Any]) -> ChatPlan:
        think = parse_fields(Reasoning, fields).is_asked
        system = self.segments.text(THINK_TO_ANSWER) if think else Prompt()
        prompt = system.followed_by(self._segment(part, editing=False) for part in _parts(turns))
        return ChatPlan(prompt + Prompt.of_text(self.segments.bos), CHAT_DEFAULTS, thinks=think)

    def plan_drawing(self, request: DrawRequest) -> Drawing:
        parts = _parts(request.turns)
        has_images = any(isinstance(part, Image) for part in parts)
        fields = DrawFields.parse(request.fields, has_images, self.checkpoint.config.get("drawing_defaults"))
        system = self.segments.text(THINK_TO_DRAW) if fields.think else Prompt()
        segments = [self._segment(part, editing=True) for part in parts]
        inputs = system.followed_by(segments)
        settings = Settings.of(fields)
        guides = self._guides(system, segments, fields.negative_prompt)[: settings.contexts - 1]
        stride, longest = self.sizes.latent.stride, self.sizes.latent.longest
        size = wished = request.size.resolve(self._default_size(inputs), stride, longest)
        if self.options.native_size or (self.options.native_size is None and request.wants_native_size):
            size = SizeWish(aspect=wished.width / wished.height).resolve(Size(longest, longest), stride, longest)
        thought_tokens = fields.max_think_tokens + 2 if fields.think else 0  # with its start and end tokens

        def contexts(thoughts: Sequence[Sequence[int]]) -> tuple[tuple[Prompt, ...], ...]:
            main = inputs.followed_by(self.segments.tokens(*thought) for thought in thoughts)
            return ((main, *guides),) * len(request.seeds)

        return Drawing(
            size=size,
            settings=settings,
            generations=(self._thought(inputs, fields, request.seeds[0]),) if fields.think else (),
            contexts=contexts,
            longest_context=max([len(inputs) + thought_tokens, *map(len, guides)]),
            inputs=inputs,
            tokens_per_image=size.height * size.width // stride**2,
            steps=fields.num_inference_steps,
            scaled_to=wished if wished != size else None,
        )

    def _segment(self, part: Part, editing: bool) -> Prompt:
        """The prompt of one text or image. The ViT reads every image; for an edit, the VAE reads it first."""
        if isinstance(part, str):
            return self.segments.text(part)
        fitted = fit_for_vae(part, self.sizes.latent)
        vit_segment = self.segments.image(VIT, fit_for_vit(fitted, self.sizes.vit), self.sizes.vit.patch)
        if not editing:
            return vit_segment
        return self.segments.image(VAE, fitted, self.sizes.latent.stride) + vit_segment

    def _guides(self, system: Prompt, segments: list[Prompt], negative: str) -> tuple[Prompt, Prompt]:
        """Returns the contexts for guidance: one without the instruction, and one without the images.

        Neither has the thought.
        """
        ends_with_image = bool(segments[-1].items)
        without_instruction = system.followed_by(segments if ends_with_image else segments[:-1])
        if negative:
            without_instruction += self.segments.text(negative)
        without_images = system.followed_by(segment for segment in segments if not segment.items)
        return without_instruction, without_images

    def _thought(self, inputs: Prompt, fields: DrawFields, seed: int) -> Generation:
        """The generation in which the model plans a drawing in words."""
        sampling = {"temperature": fields.text_temperature if fields.do_sample else 0}
        prompt = inputs + Prompt.of_text(self.segments.bos)
        return Generation(prompt, fields.max_think_tokens, seed, sampling, is_text=True)

    def _default_size(self, inputs: Prompt) -> Size:
        """The size of the last input image as the VAE sees it, or else the largest square."""
        sizes = [Size(*item.data.shape[:2]) for item in inputs.items if item.kind == VAE]
        return sizes[-1] if sizes else Size(self.sizes.latent.longest, self.sizes.latent.longest)


def _parts(turns: Sequence[Turn]) -> list[Part]:
    """The parts of all turns in order, without their roles, since BAGEL knows none."""
    return [part for turn in turns for part in turn.parts]
