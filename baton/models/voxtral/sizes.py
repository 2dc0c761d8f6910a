"""Every size of a Voxtral TTS checkpoint, from its `params.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton.errors import StartError

EMPTY, END, SPECIAL_CODES = 0, 1, 2  # a stored code is its index in the codebook plus SPECIAL_CODES
POSITIONS = 4096  # for prompt and frames together, as in the authors' server
LONGEST_CLIP_SECONDS = 30


@dataclass(frozen=True)
class StackSizes:
    """The sizes of a stack of transformer layers: the backbone, the solver or the codec's."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float

    @classmethod
    def read(cls, args: Mapping[str, Any]) -> "StackSizes":
        return cls(
            layers=args.get("n_layers", 0),  # the codec counts its layers by level
            width=args["dim"],
            mlp_width=args["hidden_dim"],
            heads=args["n_heads"],
            kv_heads=args["n_kv_heads"],
            head_size=args["head_dim"],
            eps=args.get("norm_eps", 1e-5),
        )


@dataclass(frozen=True)
class CodeSizes:
    """The sizes of the codebooks. A frame is one semantic code, then `acoustic` codes of `levels` values each."""

    semantic: int
    acoustic: int
    levels: int

    @property
    def offsets(self) -> list[int]:
        """Where each codebook begins in the backbone's table."""
        first, step = self.semantic + SPECIAL_CODES, self.levels + SPECIAL_CODES
        return [0, *(first + step * index for index in range(self.acoustic))]

    @property
    def table_rows(self) -> int:
        return _padded(self.offsets[-1] + self.levels + SPECIAL_CODES)

    @property
    def head_rows(self) -> int:
        return _padded(self.semantic + SPECIAL_CODES)


@dataclass(frozen=True)
class Level:
    """A convolution of the codec, and the layers beside it."""

    kernel: int
    stride: int
    layers: int
    window: int


@dataclass(frozen=True)
class CodecSizes:
    stack: StackSizes
    qk_eps: float
    semantic_width: int
    patch: int  # samples a step, at the finest level
    patch_kernel: int
    sample_rate: int
    encoder: tuple[Level, ...]
    decoder: tuple[Level, ...]

    @property
    def frame_samples(self) -> int:
        return self.patch * math.prod([level.stride for level in self.decoder])


@dataclass(frozen=True)
class Sizes:
    backbone: StackSizes
    vocabulary: int
    rope_theta: float
    solver: StackSizes
    solver_steps: int
    codes: CodeSizes
    codec: CodecSizes
    voices: tuple[str, ...]

    @classmethod
    def read(cls, params: Mapping[str, Any]) -> "Sizes":
        try:
            audio, codec = params["multimodal"]["audio_model_args"], params["multimodal"]["audio_tokenizer_args"]
            solver = audio["acoustic_transformer_args"]
            return cls(
                backbone=StackSizes.read(params),
                vocabulary=params["vocab_size"],
                rope_theta=params["rope_theta"],
                solver=StackSizes.read(solver),
                solver_steps=solver.get("n_decoding_steps") or 7,
                codes=CodeSizes(
                    audio["semantic_codebook_size"], audio["n_acoustic_codebook"], audio["acoustic_codebook_size"]
                ),
                codec=_codec(codec),
                voices=tuple(sorted(codec["voice"])),
            )
        except KeyError as error:
            raise StartError(f"This Voxtral checkpoint's params.json lacks {error}") from None


ENCODER_DEFAULTS = {
    "encoder_convs_kernels_str": "4,4,4,3",
    "encoder_convs_strides_str": "2,2,2,1",
    "encoder_transformer_lengths_str": "2,2,2,2",
}


def _codec(given: Mapping[str, Any]) -> CodecSizes:
    """Reads the codec's sizes. Each level's attention window follows from the strides, to span the same time."""
    args: dict[str, Any] = {**ENCODER_DEFAULTS, **given}

    def levels(half: str) -> list[tuple[int, ...]]:
        """The kernel, stride and number of layers of each level of the encoder or the decoder."""
        names = ("convs_kernels", "convs_strides", "transformer_lengths")
        columns = [map(int, args[f"{half}_{name}_str"].split(",")) for name in names]
        return list(zip(*columns, strict=True))

    window = args["attn_sliding_window_size"]
    encoder, decoder = [], []
    for kernel, stride, layers in levels("encoder"):
        encoder.append(Level(kernel, stride, layers, window))
        window //= stride
    for kernel, stride, layers in levels("decoder"):
        window *= stride
        decoder.append(Level(kernel, stride, layers, window))
    return CodecSizes(
        StackSizes.read(args),
        qk_eps=args["qk_norm_eps"],
        semantic_width=args["semantic_dim"],
        patch=args["pretransform_patch_size"],
        patch_kernel=args["patch_proj_kernel_size"],
        sample_rate=args["sampling_rate"],
        encoder=tuple(encoder),
        decoder=tuple(decoder),
    )


def _padded(rows: int) -> int:
    return 128 * math.ceil(rows / 128)
