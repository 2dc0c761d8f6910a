"""What vLLM's own MiniCPM-V 4.6 needs in order to give the authors' answers."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from baton.models.checkpoint import Checkpoint
from baton.models.family import EngineOptions, VllmFamily

VIDEO_LOADER = "baton_minicpm"


class ViewOptions(BaseModel):
    """The processor's options that a client may set: how finely a picture is sliced and downsampled.

    vLLM ignores the processor's other options, or applies them to the pixels and not to their placeholders.
    """

    model_config = ConfigDict(extra="forbid", strict=True)

    downsample_mode: Literal["4x", "16x"] = "16x"
    max_slice_nums: int = Field(default=9, ge=1, le=100)


class ProcessorOptions(ViewOptions):
    """A request's `mm_processor_kwargs`: options for all media, or for images or videos alone."""

    images_kwargs: ViewOptions = ViewOptions()
    videos_kwargs: ViewOptions = ViewOptions()


class MiniCpm(VllmFamily):
    title = "MiniCPM-V 4.6"
    engine_modules = ("baton.models.minicpm.ar.video",)
    reads_video_as_shown = True
    media_fitter = "baton.models.minicpm.ar.fitting:fit_videos"
    processor_options = ProcessorOptions

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") == "minicpmv4_6"

    def engine_options(self) -> EngineOptions:
        return EngineOptions(
            defaults={
                **super().engine_options().defaults,
                "mamba_ssm_cache_dtype": "float32",  # config.json says so too, but vLLM does not read it there
                "media_io_kwargs": {"video": {"video_backend": VIDEO_LOADER}},
            }
        )
