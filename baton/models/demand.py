"""What a stage's memory depends on, as its family knows it from the sizes alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from baton.models.size import VaeSizes

IN_A_LAYER = r".*\.\d+\."  # matches the name of any tensor of a numbered layer


@dataclass(frozen=True)
class Demand:
    """The sizes from which a stage's memory is estimated. Counts are of values, not bytes."""

    unread: str = "$^"  # matches the names of the checkpoint's tensors that the stage does not hold
    other_bytes: int = 0  # of weights that are in no safetensors file
    row: int = 0  # cached for each token of context
    context: int = 0  # the most tokens in a sequence
    state: int = 0  # float32, cached for each sequence of a recurrent model
    token: int = 0  # alive for each token of a pass
    vocabulary: int = 0
    vae_peak: int = 0
    vae_side: int = 0  # of the square at which a decoder has that peak, if it can decode in strips
    vae_strips_peak: int = 0  # for the same square
    quantised: str = IN_A_LAYER  # matches the names of the matrices that it holds in 8 bits, if asked to
    # The planner goes no lower than these. They are what one request at the model's native size needs.
    least_context: int = 4096  # tokens, in the cache or the pool
    least_pass: int = 2048  # tokens in one pass


def token_values(width: int, mlp_width: int) -> int:
    """A token's peak values, in a gated MLP: both projections, their product, and a few copies of the stream."""
    return 3 * mlp_width + 6 * width


def vae_peak(vae: VaeSizes, pixels: int, decodes: bool) -> int:
    """A VAE's peak values: about five tensors at the full size, in a decoder with the second level's channels."""
    level = 1 if decodes else 0
    return 5 * pixels * vae.widths[min(level, len(vae.widths) - 1)]


def with_decoder(demand: Demand, vae: VaeSizes, side: int) -> Demand:
    """Adds the peaks of a VAE that decodes squares up to this side.

    In strips, only a block's input, inner tensor and output are whole. A strip's own tensors add about a seventh.
    """
    channels = vae.widths[min(1, len(vae.widths) - 1)] + 2 * vae.widths[0]
    whole = vae_peak(vae, side**2, decodes=True)
    return replace(demand, vae_peak=whole, vae_side=side, vae_strips_peak=side**2 * channels * 8 // 7)


def transformer_demand(config: Mapping[str, Any]) -> Demand:
    """A language model's demand, from a configuration in the words of transformers or of Mistral's `params.json`."""
    text = {**config, **(config.get("llm_config") or {}), **(config.get("text_config") or {})}

    def size(*names: str, default: int = 0) -> int:
        return next((text[name] for name in names if isinstance(text.get(name), int)), default)

    width, heads = size("hidden_size", "dim", "n_embd"), size("num_attention_heads", "n_heads", "n_head", default=1)
    layers = size("num_hidden_layers", "n_layers", "n_layer")
    recurrent = sum("linear" in kind or "mamba" in kind for kind in text.get("layer_types") or ())
    row = 2 * size("num_key_value_heads", "n_kv_heads", default=heads) * size("head_dim", default=width // heads)
    return Demand(
        state=recurrent * size("linear_num_value_heads") * size("linear_key_head_dim") * size("linear_value_head_dim"),
        row=(layers - recurrent) * (size("kv_lora_rank") + size("qk_rope_head_dim") or row),
        context=size("max_position_embeddings", "n_positions", default=2048),
        token=token_values(width, size("intermediate_size", "hidden_dim", default=4 * width)),
        vocabulary=size("vocab_size"),
    )
