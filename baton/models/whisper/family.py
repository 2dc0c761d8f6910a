"""Whisper has only an `ar` stage. vLLM's own serving code would leave out its rules of decoding, and encode twice."""

from dataclasses import dataclass

from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand, token_values
from baton.models.family import EngineOptions, Family

GENERATION = "generation_config.json"


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that have a part in Whisper's rules. All from `end` on are special."""

    end: int
    start: int
    previous: int  # opens the text that came before
    no_timestamps: int
    languages: dict[str, int]  # by code; none for a model that knows only English
    tasks: dict[str, int]
    never: list[int]
    never_first: list[int]
    latest_first_timestamp: int

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1


class Whisper(Family):
    title = "Whisper"
    transcriber = "baton.models.whisper.ar.transcriber:WhisperTranscriber"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        generation = checkpoint.config | checkpoint.read_json(GENERATION)
        languages = generation.get("lang_to_id", {}) if generation.get("is_multilingual", True) else {}
        self.vocabulary = Vocabulary(
            end=checkpoint.config["eos_token_id"],
            start=generation["decoder_start_token_id"],
            previous=generation.get("prev_sot_token_id") or generation["no_timestamps_token_id"] - 2,
            no_timestamps=generation["no_timestamps_token_id"],
            languages={token.strip("<|>"): number for token, number in languages.items()},
            tasks=generation.get("task_to_id", {}),
            never=generation.get("suppress_tokens") or [],
            never_first=generation.get("begin_suppress_tokens") or [],
            latest_first_timestamp=generation.get("max_initial_timestamp_index") or checkpoint.config["vocab_size"],
        )
        forced = dict(generation.get("forced_decoder_ids") or ()).get(1, -1)
        by_token = {number: code for code, number in self.vocabulary.languages.items()}
        self.own_language: str | None = generation.get("language") or by_token.get(forced)  # as a fine-tune may have

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """A checkpoint that does not say which its special tokens are is left to vLLM."""
        is_whisper = "WhisperForConditionalGeneration" in (checkpoint.config.get("architectures") or ())
        return (
            is_whisper and checkpoint.has(GENERATION) and "no_timestamps_token_id" in checkpoint.read_json(GENERATION)
        )

    def engine_options(self) -> EngineOptions:
        return EngineOptions(required={"logits_processors": ["baton.models.whisper.ar.rules:WhisperRules"]})

    def demand(self, stage: str) -> Demand:
        config = self.checkpoint.config
        context = config["max_source_positions"] + config["max_target_positions"]
        return Demand(
            other_bytes=super().demand(stage).other_bytes,
            row=2 * config["d_model"] * config["decoder_layers"],
            context=context,
            least_context=context,
            token=token_values(config["d_model"], config["encoder_ffn_dim"]),
            vocabulary=config["vocab_size"],
        )
