"""How a request to MammothModa2 becomes prompts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from baton.errors import BadRequest, StartError
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand, token_values, with_decoder
from baton.models.family import (
    HIDDEN_STATES,
    ChatPlan,
    Drawing,
    DrawRequest,
    EngineOptions,
    Family,
    Generation,
    Reasoning,
    Turn,
)
from baton.models.mammoth.fields import DrawFields, Settings
from baton.models.mammoth.sizes import Sizes
from baton.models.mammoth.tokenizer import Tokenizer, as_plain_text
from baton.models.prompt import Prompt
from baton.models.qwen.pictures import LARGEST_ASPECT, Preprocessor
from baton.models.size import Size
from baton.models.workloads import RequestWorkload, Workloads
from baton.validation import parse_fields

COLUMNS, SCALE = "grid_columns", "grid_scale"  # in an engine request's `extra_args`
SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty")
DEFAULT_SIZE = Size(1024, 1024)
SMALLEST_NATIVE = Size(512, 512)
LONGEST_SIDE = 2048
# The authors count the assistant's line as 10 tokens, which it is when both sides of the grid have two digits.
ASSISTANT_LINE = 10
TEXT_ROOM = 512  # the most tokens that a branch of the DiT usually has beside its image

DIFFUSION_ONLY = r"gen_(transformer|image_condition_refiner|vae)\."
# What the diffusion stage does not read: the language model, and the tensors for editing, which this model cannot do.
NOT_DRAWING = r"llm_model\.|gen_vae\.encoder\.|gen_transformer\.(ref_image_|image_index_embedding)"
QUANTISED = (
    r"llm_model\.model\.(language_model|visual\.(blocks|merger))\."
    r"|gen_(transformer|image_condition_refiner)\.(layers|noise_refiner|context_refiner)\."
)

BENCH_GRID = {"size": "16x16", "num_inference_steps": 1, "guidance_scale": 1, "ar_height": 16, "ar_width": 16}


class Mammoth(Family):
    title = "MammothModa2"
    engine_classes: ClassVar[Mapping[str, str]] = {"BatonMammoth": "baton.models.mammoth.ar.model:MammothForCausalLM"}
    engine_tokenizer = "baton.models.mammoth.ar.tokenizer:text_tokenizer"
    painter = "baton.models.mammoth.painter:MammothPainter"
    exported_layers = HIDDEN_STATES
    builds_chat_prompts = True
    draw_fields = DrawFields
    workloads = Workloads(
        steps={"denoise-mammoth": "baton.models.mammoth.workload:denoising_step"},
        whole={"mammoth-1024": "baton.models.mammoth.workload:large_image"},
        requests={
            "grid-1": (RequestWorkload(BENCH_GRID, 1), RequestWorkload(BENCH_GRID | {"ar_cfg_scale": 1}, 1)),
            "grid-8": (RequestWorkload(BENCH_GRID, 8), RequestWorkload(BENCH_GRID, 1)),
        },
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.sizes = Sizes.read(checkpoint.config)
        self.tokenizer = Tokenizer(checkpoint)
        self.preprocessor = Preprocessor.read(checkpoint)
        self._chat_config = checkpoint.read_json("und_generation_config.json")
        self._grid_config = checkpoint.read_json("t2i_generation_config.json")
        try:
            self.end_of_line = self._grid_config["eol_token_id"]
            self.visual_tokens = range(
                self._grid_config["visual_token_start_id"], self._grid_config["visual_token_end_id"]
            )
            self._image_end = self.tokenizer.special("image end")
        except KeyError as error:
            raise StartError(f"This MammothModa2 checkpoint does not define {error}") from None
        if self.tokenizer.special("endofline") != self.sizes.language.text_vocabulary:
            raise StartError("This MammothModa2 checkpoint's tokenizer does not end at gen_vocab_start_index")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") == "mammothmoda2"

    @property
    def can_share_weights(self) -> bool:
        return True

    def demand(self, stage: str) -> Demand:
        language, dit = self.sizes.language, self.sizes.dit
        hidden = math.prod(language.row_shape)  # the values of one cached hidden state
        if stage == "diffusion":
            branch_tokens = math.prod(DEFAULT_SIZE) // self.sizes.stride**2 + TEXT_ROOM
            demand = Demand(NOT_DRAWING, row=hidden, token=token_values(dit.width, dit.mlp_width))
            demand = replace(demand, quantised=QUANTISED, least_pass=2 * branch_tokens)
            return with_decoder(demand, self.sizes.vae, LONGEST_SIDE)
        demand = super().demand(stage)
        token = token_values(language.width, language.mlp_width)
        return replace(demand, unread=DIFFUSION_ONLY, quantised=QUANTISED, row=demand.row + hidden, token=token)

    def engine_config(self) -> dict[str, Any]:
        language = self.sizes.language
        stops = [self.tokenizer.special(name) for name in ("im_end", "endoftext")]
        return {
            "model_type": "qwen2_5_vl_text",
            "architectures": ["BatonMammoth"],
            "num_hidden_layers": language.layers,
            "hidden_size": language.width,
            "num_attention_heads": language.heads,
            "num_key_value_heads": language.kv_heads,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": language.rope_theta,
                "mrope_section": list(language.rope_sections),
            },
            "vocab_size": language.text_vocabulary + language.gen_vocabulary,
            "max_position_embeddings": language.positions,
            "bos_token_id": None,
            "eos_token_id": self._chat_config.get("eos_token_id", stops),
            "dtype": "bfloat16",
        }

    def engine_options(self) -> EngineOptions:
        return EngineOptions(
            required={
                "generation_config": "vllm",
                "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
                "mm_processor_cache_gb": 0,
                # Whether a guided sequence advances is known only after its step.
                "scheduler_cls": "baton.models.mammoth.ar.scheduler.PairScheduler",
                "async_scheduling": False,
                "scheduling_policy": "fcfs",
                "speculative_config": None,
            }
        )

    def picture_size(self, size: Size) -> Size:
        width, height = self.preprocessor.fitted_size(size.width, size.height)
        is_near_refusal = any(max(sides) > LARGEST_ASPECT * min(sides) for sides in (size, (width, height)))
        return size if is_near_refusal else Size(height, width)

    def plan_chat(self, turns: Sequence[Turn], fields: Mapping[str, Any]) -> ChatPlan:
        if parse_fields(Reasoning, fields).is_asked:
            raise BadRequest("This model cannot reason: leave out think, reasoning_effort and enable_thinking")
        ids = self.tokenizer.encode_chat([_message(turn) for turn in turns], add_generation_prompt=True)
        items = [self.preprocessor.item(part) for turn in turns for part in turn.parts if not isinstance(part, str)]
        pad = self.tokenizer.special("image_pad")
        prompt = Prompt()
        for item in items:  # the template writes one pad token for each image
            at = ids.index(pad)
            before, ids = ids[:at], ids[at + 1 :]
            extent = max(item.data.shape[:2]) // self.preprocessor.stride
            prompt += Prompt.of_text(*before) + Prompt((pad,) * item.length, (item,), extent)
        return ChatPlan(prompt + Prompt.of_text(*ids), _sampling_defaults(self._chat_config))

    def plan_drawing(self, request: DrawRequest) -> Drawing:
        fields = parse_fields(DrawFields, _sampling_defaults(self._grid_config) | dict(request.fields))
        smallest = SMALLEST_NATIVE if request.wants_native_size else None
        size, wished = request.size.resolve_natively(DEFAULT_SIZE, self.sizes.stride, LONGEST_SIDE, smallest)
        grid = fields.grid(size)
        prompt = self._image_prompt(request.text, grid, add_generation_prompt=True)
        negative = (self._image_prompt(fields.negative_prompt, grid),) if any(fields.guided_steps) else ()
        first = self._grid_generation(prompt, grid, fields)
        # Greedy grids are all the same, so one serves every image.
        seeds = request.seeds if fields.temperature else request.seeds[:1]
        generations = tuple(replace(first, seed=seed) for seed in seeds)
        text_rows, image_rows = self._condition_rows(prompt, first.max_tokens)

        def contexts(written: Sequence[Sequence[int]]) -> tuple[tuple[Prompt, ...], ...]:
            by_grid = [(prompt + Prompt.of_text(*ids, self._image_end), *negative) for ids in written]
            return tuple(by_grid[index % len(by_grid)] for index in range(len(request.seeds)))

        return Drawing(
            size=size,
            settings=Settings(fields.text_guidance_scale, fields.guided_steps, text_rows, image_rows),
            generations=generations,
            contexts=contexts,
            longest_context=max([len(prompt) + first.max_tokens + 1, *map(len, negative)]),
            inputs=prompt,
            tokens_per_image=size.height * size.width // self.sizes.stride**2,
            steps=fields.num_inference_steps,
            scaled_to=wished if wished != size else None,
        )

    def _image_prompt(self, text: str, grid: Size, add_generation_prompt: bool = False) -> Prompt:
        """The prompt that asks for a grid of this size, from the checkpoint's chat template."""
        messages = [_message(Turn("system", ["You are a helpful image generator."])), _message(Turn("user", [text]))]
        variables = {"t2i_generate": True, "ar_height": grid.height, "ar_width": grid.width}
        ids = self.tokenizer.encode_chat(messages, add_generation_prompt=add_generation_prompt, **variables)
        return Prompt.of_text(*ids)

    def _grid_generation(self, prompt: Prompt, grid: Size, fields: DrawFields) -> Generation:
        """The generation that writes a grid: its cells, with a line end after each row. The caller sets the seed.

        Its guide sees only the assistant's line, and so not what was asked.
        """
        return Generation(
            prompt,
            max_tokens=grid.height * (grid.width + 1),
            seed=0,
            sampling={name: getattr(fields, name) for name in SAMPLING},
            options={COLUMNS: grid.width, SCALE: fields.ar_cfg_scale},
            guide=Prompt.of_text(*prompt.token_ids[-ASSISTANT_LINE:]) if fields.ar_cfg_scale > 1 else None,
        )

    def _condition_rows(self, prompt: Prompt, grid_tokens: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns which hidden states are the DiT's text and which its image, by the rule of the authors' later code.

        Their released code counts back from the end of the finished sequence, and so shows the DiT 9 cells of the grid.
        """
        ids = prompt.token_ids
        cut = len(ids) - ASSISTANT_LINE
        first_generated = self.sizes.language.text_vocabulary
        unread = {self.tokenizer.special(name) for name in ("vision_start", "vision_end", "image_pad", "video_pad")}
        text = (row for row in range(cut) if ids[row] < first_generated and ids[row] not in unread)
        markers = (row for row in range(cut, len(ids)) if ids[row] >= first_generated)
        grid = range(len(ids), len(ids) + grid_tokens + 1)  # with the token that ends the image
        return tuple(text), (*markers, *grid)


def _message(turn: Turn) -> dict[str, Any]:
    """A turn in the form that the chat template reads."""
    content = [
        {"type": "text", "text": as_plain_text(part)} if isinstance(part, str) else {"type": "image"}
        for part in turn.parts
    ]
    return {"role": "system" if turn.role == "developer" else turn.role, "content": content}


def _sampling_defaults(file: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling parameters in one of the checkpoint's generation configs. Without `do_sample`, they are greedy."""
    given = {name: file[name] for name in SAMPLING if file.get(name) is not None}
    return given if file.get("do_sample") else given | {"temperature": 0}
