"""The checkpoint's names for the tensors of one expert in one layer."""

from dataclasses import dataclass

MODEL = "language_model.model"


@dataclass(frozen=True)
class ExpertNames:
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
        prefix, suffix = f"{MODEL}.layers.{layer}", "_moe_gen" if generates else ""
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
