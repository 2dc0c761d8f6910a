"""How a request to Z-Image becomes prompts."""

from pydantic import BaseModel, ConfigDict, Field

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand, token_values, with_decoder
from baton.models.family import Drawing, DrawRequest
from baton.models.flow.family import LONGEST_SIDE, PATCH, FlowFamily, Settings
from baton.models.prompt import Prompt
from baton.models.size import VaeSizes
from baton.models.workloads import Workloads
from baton.validation import parse_fields

TEXT_TOKENS = 512  # at which a prompt is cut
TURBO_SHIFT, TURBO = 3, {"num_inference_steps": 8, "guidance_scale": 0}  # only its scheduler tells Turbo apart


class DrawFields(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    num_inference_steps: int = Field(default=50, ge=1, le=10_000)
    guidance_scale: float = Field(default=5, ge=0, le=20)
    negative_prompt: str = ""
    cfg_truncation: float = Field(default=1, ge=0)
    cfg_normalization: float = Field(default=0, ge=0)


class ZImage(FlowFamily):
    title = "Z-Image"
    pipelines = ("ZImagePipeline",)
    painter = "baton.models.z_image.painter:ZImagePainter"
    draw_fields = DrawFields
    workloads = Workloads(pipelines={"z-image": "baton.models.z_image.workload:write_checkpoint"})
    skips_last_layer = True
    longest_context = TEXT_TOKENS

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        try:
            self.vae_sizes = VaeSizes.of_diffusers(self.vae)
            self._denoiser_width = self.denoiser["dim"]
        except KeyError as error:
            raise StartError(f"This Z-Image checkpoint's configuration lacks {error}") from None

    @property
    def stride(self) -> int:
        return PATCH * self.vae_sizes.downsampling

    def denoiser_demand(self) -> Demand:
        token = token_values(self._denoiser_width, self._denoiser_width * 8 // 3)
        demand = Demand(token=token, quantised=r"transformer\.(layers|noise_refiner|context_refiner)\.")
        return with_decoder(demand, self.vae_sizes, LONGEST_SIDE)

    def plan_drawing(self, request: DrawRequest) -> Drawing:
        defaults = TURBO if self.scheduler.get("shift") == TURBO_SHIFT else {}
        given = {name: value for name, value in request.fields.items() if value is not None}
        fields = parse_fields(DrawFields, defaults | given)
        texts = [request.text, fields.negative_prompt] if fields.guidance_scale > 0 else [request.text]
        limits = fields.cfg_truncation, fields.cfg_normalization
        settings = Settings(fields.num_inference_steps, fields.guidance_scale, *limits)
        return self.drawing(request, [self._prompt(text) for text in texts], settings)

    def _prompt(self, text: str) -> Prompt:
        return Prompt.of_text(*self.tokenizer.chat(self.tokenizer.text(f"user\n{text}")).token_ids[:TEXT_TOKENS])
