"""How a request to Qwen-Image, or to one of its editors, becomes prompts."""

import math
from collections.abc import Sequence

import numpy as np
from PIL.Image import Image, Resampling
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from baton.errors import BadRequest, StartError
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand, token_values
from baton.models.family import Drawing, DrawRequest
from baton.models.flow.family import DEFAULT_SIZE, LONGEST_SIDE, PATCH, FlowFamily, Settings
from baton.models.prompt import Item, Prompt
from baton.models.qwen.pictures import Preprocessor, check_aspect
from baton.models.size import Size
from baton.validation import parse_fields

DRAWER, FIRST_EDITOR, EDITOR = "QwenImagePipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline"
# The system prompts that the models were trained with, and how many rows of a context the denoiser then leaves out.
DRAWING_TASK = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)
EDITING_TASK = (
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain how "
    "the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consistency with the original input where appropriate."
)
DRAWING_SKIPS, EDITING_SKIPS = 34, 64
DRAWING_ROWS = 512  # at which a drawing's prompt is cut
EDITING_ROWS = 3584  # the denoiser's rope has 4,096 positions, and the text's begin at up to 452
ENCODED_SIDE, SEEN_SIDE = 1024, 384  # of a square with a picture's area, for the VAE and for `EDITOR`'s text encoder
MOST_PICTURES = 4


class DrawFields(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    num_inference_steps: int = Field(default=50, ge=1, le=10_000)
    true_cfg_scale: float = Field(
        default=4, ge=0, le=20, validation_alias=AliasChoices("true_cfg_scale", "guidance_scale")
    )
    negative_prompt: str | None = None


class QwenImage(FlowFamily):
    title = "Qwen-Image"
    pipelines = (DRAWER, FIRST_EDITOR, EDITOR)
    painter = "baton.models.qwen_image.painter:QwenImagePainter"
    draw_fields = DrawFields
    picture_turns = 1

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._pipeline = checkpoint.pipeline["_class_name"]
        self.skipped_rows = EDITING_SKIPS if self.edits else DRAWING_SKIPS
        try:
            self._cell = 2 ** len(self.vae["temperal_downsample"])
            self._vae_width = self.vae["base_dim"] * self.vae["dim_mult"][0]
            self._denoiser_width = self.denoiser["num_attention_heads"] * self.denoiser["attention_head_dim"]
        except KeyError as error:
            raise StartError(f"This Qwen-Image checkpoint's configuration lacks {error}") from None
        if self.edits:
            self.preprocessor = Preprocessor.read(checkpoint.component("processor"))
            self._seen_side = SEEN_SIDE if self._pipeline == EDITOR else ENCODED_SIDE
            self._markers = [self.tokenizer.control(name) for name in ("vision_start", "image_pad", "vision_end")]

    @property
    def edits(self) -> bool:
        return self._pipeline != DRAWER

    @property
    def stride(self) -> int:
        return PATCH * self._cell

    @property
    def longest_context(self) -> int:
        return self.skipped_rows + (EDITING_ROWS if self.edits else DRAWING_ROWS)

    @property
    def largest_seen(self) -> Size:
        """A size with as many tokens as a picture can have in the encoder. Rounding can double a thin one's area."""
        side = self.preprocessor.stride * math.ceil(self._seen_side / self.preprocessor.stride)
        return Size(side, 2 * side)

    def denoiser_demand(self) -> Demand:
        token = token_values(self._denoiser_width, 4 * self._denoiser_width)
        # At the full size, the VAE has about three tensors of twice its first width.
        peak = 6 * self._vae_width * LONGEST_SIDE**2
        return Demand(token=token, quantised=r"transformer\.transformer_blocks\.", vae_peak=peak)

    def plan_drawing(self, request: DrawRequest) -> Drawing:
        fields, pictures = parse_fields(DrawFields, request.fields), request.pictures if self.edits else []
        most = MOST_PICTURES if self._pipeline == EDITOR else 1
        if len(pictures) > most:
            raise BadRequest(f"image: this model takes at most {most} at once, and there are {len(pictures)}", "image")
        for picture in pictures:
            check_aspect(picture)
        seen = [self.preprocessor.item(_with_area(picture, self._seen_side)) for picture in pictures]
        encoded = [np.asarray(_with_area(picture, ENCODED_SIDE)) for picture in pictures]
        texts = [request.text]
        if fields.negative_prompt is not None and fields.true_cfg_scale > 1:
            texts.append(fields.negative_prompt)
        settings = Settings(fields.num_inference_steps, fields.true_cfg_scale, pictures=encoded)
        default_size = Size(*encoded[-1].shape[:2]) if encoded else DEFAULT_SIZE
        return self.drawing(request, [self._prompt(text, seen) for text in texts], settings, default_size)

    def _prompt(self, text: str, pictures: Sequence[Item]) -> Prompt:
        asked, pending = Prompt(), "user\n"  # the text that is still to be tokenised, up to the next control token
        for number, item in enumerate(pictures, 1):
            start, pad, end = self._markers
            label = f"Picture {number}: " if self._pipeline == EDITOR else ""
            asked += self.tokenizer.text(pending + label) + start + Prompt(pad.token_ids * item.length, (item,)) + end
            pending = ""
        task = self.tokenizer.text(f"system\n{EDITING_TASK if self.edits else DRAWING_TASK}")
        prompt = self.tokenizer.chat(task, asked + self.tokenizer.text(pending + text))
        return prompt if self.edits else Prompt.of_text(*prompt.token_ids[: self.longest_context])


def _with_area(picture: Image, side: int) -> Image:
    """Resizes a picture to about the area of a square of this side, with sides that are multiples of 32."""
    aspect = picture.width / picture.height
    width = math.sqrt(side**2 * aspect)
    columns, rows = round(width / 32), round(width / aspect / 32)
    return picture.resize((32 * columns, 32 * rows), Resampling.LANCZOS)
