"""The keys of Qwen3-TTS's configuration files that Baton reads."""

import math
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.validation import first_mistake

CODEC = "speech_tokenizer"  # its folder


class Stack(BaseModel):
    """The sizes of a transformer."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float


class Predictor(Stack):
    vocab_size: int


class Talker(Stack):
    vocab_size: int  # of the first code, with the control tokens
    text_vocab_size: int
    text_hidden_size: int
    num_code_groups: int
    code_predictor_config: Predictor
    codec_bos_id: int
    codec_eos_token_id: int
    codec_pad_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int]
    spk_id: dict[str, int] = {}
    spk_is_dialect: dict[str, str | bool] = {}


class SpeakerEncoder(BaseModel):
    """The published files give only `enc_dim`."""

    enc_dim: int = 1024
    mel_dim: int = 128
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128


class Sizes(BaseModel):
    tokenizer_type: Literal["qwen3_tts_tokenizer_12hz"]
    tts_model_type: Literal["custom_voice", "voice_design", "base"]
    tts_model_size: str
    tts_bos_token_id: int
    tts_eos_token_id: int
    tts_pad_token_id: int
    talker_config: Talker
    speaker_encoder_config: SpeakerEncoder = SpeakerEncoder()


class Decoder(Stack):
    codebook_size: int
    codebook_dim: int
    num_quantizers: int
    latent_dim: int
    decoder_dim: int
    sliding_window: int
    upsampling_ratios: tuple[int, ...]  # at the latent's width
    upsample_rates: tuple[int, ...]  # each of which halves the width

    @property
    def frame_samples(self) -> int:
        return math.prod(self.upsampling_ratios + self.upsample_rates)


class CodecSizes(BaseModel):
    output_sample_rate: int
    decoder_config: Decoder
    encoder_config: dict[str, Any]  # Mimi's, for transformers


Config = TypeVar("Config", bound=BaseModel)


def read_config(schema: type[Config], checkpoint: Checkpoint) -> Config:
    try:
        return schema.model_validate(checkpoint.config)
    except ValidationError as error:
        raise StartError(f"{checkpoint.folder / 'config.json'}: {': '.join(first_mistake(error))}") from None
