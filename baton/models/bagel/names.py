"""The checkpoint's names for its tensors."""

from dataclasses import dataclass

MODEL = "language_model.model"

# Patterns that match the start of a tensor's name.
AR_ONLY = r"vit_model\.|vit_pos_embed\.|connector\.|encoder\.|language_model\.(lm_head|model\.norm)\."
DIFFUSION_ONLY = r"decoder\.|llm2vae\.|language_model\.model\.norm_moe_gen\."
FOR_EDITING = r".*_moe_gen\.|encoder\.|vae2llm\.|time_embedder\.|latent_pos_embed\."  # in the `ar` stage
QUANTISED = r"language_model\.model\.(layers|embed_tokens)\.|vit_model\.vision_model\.encoder\."


@dataclass(frozen=True)
class ExpertNames:
    """The names of one expert's tensors in one layer."""

    attention_norm: str
    qkv: tuple[str, ...]
    q_norm: str
    k_norm: str
    out: str
    mlp_norm: str
    gate_up: tuple[str, ...]
    down: str

    @classmethod
    def of(cls, layer: int, generates: bool) -> "ExpertNames":
        """The generation expert's names if `generates`, and otherwise the understanding expert's."""
        prefix = f"{MODEL}.layers.{layer}"
        suffix = "_moe_gen" if generates else ""
        return cls(
            attention_norm=f"{prefix}.input_layernorm{suffix}.weight",
            qkv=tuple(f"{prefix}.self_attn.{part}_proj{suffix}" for part in "qkv"),
            q_norm=f"{prefix}.self_attn.q_norm{suffix}.weight",
            k_norm=f"{prefix}.self_attn.k_norm{suffix}.weight",
            out=f"{prefix}.self_attn.o_proj{suffix}",
            mlp_norm=f"{prefix}.post_attention_layernorm{suffix}.weight",
            gate_up=tuple(f"{prefix}.mlp{suffix}.{part}_proj" for part in ("gate", "up")),
            down=f"{prefix}.mlp{suffix}.down_proj",
        )
