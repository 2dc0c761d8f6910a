"""The table of stage kinds, which the rest of the server reads. Others add rows through the group `baton.kinds`."""

from functools import cache
from importlib.metadata import entry_points

from baton.config import ModelConfig
from baton.errors import StartError
from baton.models.family import Family
from baton.stages.acoustic.client import SynthesiserClient, VocoderClient
from baton.stages.acoustic.config import AcousticConfig, VocoderMemory
from baton.stages.ar.client import ArClient
from baton.stages.ar.config import FOR_EXPORTS, FOR_FRAMES, ArConfig
from baton.stages.ar.memory import EngineMemory
from baton.stages.diffusion.client import DiffusionClient, PipelineClient
from baton.stages.diffusion.config import DiffusionConfig, DiffusionMemory, PipelineConfig, PipelineMemory
from baton.stages.kind import Kind, StageConfig
from baton.validation import did_you_mean

PASSES = ("passes", "Forward passes")
BATCHED = ("batched", "Sequences, images or chunks in all passes")
IMAGES = ("images", "Images that were drawn")
NETWORK_INSPECTOR = "baton.stages.inspection:network_problems"

ENGINE = Kind(
    attribute="engine_tasks",
    stage="ar",
    replica="baton.stages.ar.replica:ArStage",
    client=ArClient,
    queue_unit="text_tokens",
    section=ArConfig,
    memory=EngineMemory,
    metrics={
        "engine_steps": PASSES,
        "sequence_steps": BATCHED,
        "prefilled_tokens": ("prefilled_tokens", "Tokens of prompts that were computed"),
        "cached_tokens": ("prefix_hit_tokens", "Tokens of prompts that were in the prefix cache"),
        "generated_tokens": ("generated_tokens", "Tokens and frames that were generated"),
        "preemptions": ("preemptions", "Sequences that had to give up their KV"),
        "exports": ("transfers", "Hand-overs that arrived"),
        "failed_exports": ("failed_transfers", "Hand-overs that failed"),
        "sent_bytes": ("kv_bytes", "Bytes that were handed over"),
    },
    inspector="baton.stages.ar.engine.outline:engine_problems",
    routes_by_key=True,
)
PAINTER = Kind(
    attribute="painter",
    stage="diffusion",
    replica="baton.stages.diffusion.replica:DiffusionStage",
    client=DiffusionClient,
    queue_unit="image_tokens",
    section=DiffusionConfig,
    memory=DiffusionMemory,
    metrics={"passes": PASSES, "steps": BATCHED, "images": IMAGES},
    inspector=NETWORK_INSPECTOR,
    calls=(ENGINE,),
    engine_options=FOR_EXPORTS,
    receives_tensors=True,
    uses_all_cores=True,  # since each of its products has many rows
)
PIPELINE = Kind(
    attribute="pipeline",
    stage="diffusion",
    replica="baton.stages.diffusion.whole:PipelineStage",
    client=PipelineClient,
    queue_unit="image_tokens",
    section=PipelineConfig,
    memory=PipelineMemory,
    metrics={"passes": PASSES, "images": IMAGES},
    inspector="baton.stages.diffusion.whole:pipeline_problems",
    uses_all_cores=True,
)
VOCODER = Kind(
    attribute="vocoder",
    stage="acoustic",
    replica="baton.stages.acoustic.vocoder:VocoderStage",
    client=VocoderClient,
    queue_unit="speech_characters",
    section=AcousticConfig,
    memory=VocoderMemory,
    metrics={"passes": PASSES, "chunks": BATCHED, "frames": ("frames", "Frames of speech that were decoded")},
    inspector=NETWORK_INSPECTOR,
    calls=(ENGINE,),
    engine_options=FOR_FRAMES,
    dtype="float32",  # a codec is small, and in 16 bits its samples are audibly off
)
SYNTHESISER = Kind(
    attribute="synthesiser",
    stage="acoustic",
    replica="baton.stages.acoustic.synthesiser:SynthesiserStage",
    client=SynthesiserClient,
    queue_unit="speech_characters",
    section=AcousticConfig,
    metrics={"passes": PASSES, "chunks": BATCHED},
    runs_on_gpu=False,
    dtype="float32",
    keeps_its_threads=True,
)


@cache
def all_kinds() -> list[Kind]:
    added = [entry.load() for entry in entry_points(group="baton.kinds")]
    return [ENGINE, PAINTER, PIPELINE, VOCODER, SYNTHESISER, *added]


def stage_names() -> list[str]:
    return list(dict.fromkeys(kind.stage for kind in all_kinds()))


def kinds_of(family: Family) -> dict[str, Kind]:
    """A model's stages by name: the kinds whose attribute its family sets, each after those that it calls."""

    def with_callees(kind: Kind) -> list[Kind]:
        return [*(one for callee in kind.calls for one in with_callees(callee)), kind]

    declared = [kind for kind in all_kinds() if getattr(family, kind.attribute, None)]
    return {one.stage: one for kind in declared for one in with_callees(kind)}


def written_sections(model: ModelConfig) -> dict[str, StageConfig]:
    """The sections that the user has written, before the family is known: any kind of that stage may accept each."""
    return {stage: _first_accepted(model, stage) for stage in model.stages}


def names_of(model: ModelConfig) -> list[str]:
    """All the names under which clients can ask for a model."""
    of_stages = [name for section in written_sections(model).values() for name in section.model_names()]
    return [model.served_name, *of_stages, *model.aliases]


def _first_accepted(model: ModelConfig, stage: str) -> StageConfig:
    refusals = []
    for kind in (kind for kind in all_kinds() if kind.stage == stage):
        try:
            return kind.read_section(model)
        except StartError as error:
            refusals.append(error)
    unknown = StartError(f"stages.{stage}: not a known option{did_you_mean(stage, stage_names())}")
    raise refusals[0] if refusals else unknown
