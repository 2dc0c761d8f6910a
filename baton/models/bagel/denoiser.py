"""The transformer as the diffusion stage runs it: canvases of any sizes, each against a fixed context, in one pass.

A canvas is its latent tokens, which use the generation expert, and two markers, which use the understanding expert.
The two kinds stay in separate tensors and meet only in attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from baton.models.bagel.names import MODEL, ExpertNames
from baton.models.bagel.sizes import TransformerSizes
from baton.models.layers import GatedMlp, attend
from baton.models.weights import Slot, fused_slots, module_slots


@dataclass(frozen=True)
class Branch:
    """A context, ready for a canvas to be evaluated against it."""

    runs: tuple[Tensor, ...]  # each [layers, tokens, kv_heads, key then value]
    turn: Tensor  # [cos and sin, head_size]: the whole canvas has one rope position


def rope_turn(position: int, sizes: TransformerSizes) -> Tensor:
    """The sines of the first half are negated, so that `rotate` needs no split."""
    exponents = torch.arange(0, sizes.head_size, 2, dtype=torch.float32, device="cpu") / sizes.head_size
    angles = position * (1 / sizes.rope_theta**exponents)
    return torch.stack([angles.cos().repeat(2), torch.cat([-angles.sin(), angles.sin()])])


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """[tokens, heads, head_size] by [tokens, 2, head_size]. Channel j pairs with j + head_size / 2."""
    return torch.addcmul(heads * turns[:, :1], heads.roll(heads.shape[-1] // 2, -1), turns[:, 1:])


class Expert(nn.Module):
    def __init__(self, sizes: TransformerSizes) -> None:
        super().__init__()
        self.head_counts = [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        self.head_size = sizes.head_size
        self.attention_norm = nn.RMSNorm(sizes.width, sizes.eps)
        self.qkv = nn.Linear(sizes.width, sum(self.head_counts) * sizes.head_size)
        self.q_norm = nn.RMSNorm(sizes.head_size, sizes.eps)
        self.k_norm = nn.RMSNorm(sizes.head_size, sizes.eps)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.mlp_norm = nn.RMSNorm(sizes.width, sizes.eps)
        self.mlp = GatedMlp(sizes.width, sizes.mlp_width)

    def project(self, hidden: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        """Queries [tokens, heads, head_size], and keys with values as the context holds them."""
        heads = self.qkv(self.attention_norm(hidden)).unflatten(1, (-1, self.head_size))
        queries, keys, values = heads.split(self.head_counts, 1)
        return rotate(self.q_norm(queries), turns), torch.cat([rotate(self.k_norm(keys), turns), values], -1)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.out(attended)
        return hidden + self.mlp(self.mlp_norm(hidden))

    def slots(self, names: ExpertNames) -> dict[str, Slot]:
        return {
            names.attention_norm: Slot.of(self.attention_norm.weight),
            **fused_slots(names.qkv, [count * self.head_size for count in self.head_counts], self.qkv),
            names.q_norm: Slot.of(self.q_norm.weight),
            names.k_norm: Slot.of(self.k_norm.weight),
            **module_slots(f"{names.out}.", self.out),
            names.mlp_norm: Slot.of(self.mlp_norm.weight),
            **self.mlp.slots(names.gate_up, names.down),
        }


class Layer(nn.Module):
    def __init__(self, sizes: TransformerSizes, index: int) -> None:
        super().__init__()
        self.index, self.is_last = index, index == sizes.layers - 1
        self.und, self.gen = Expert(sizes), Expert(sizes)

    def forward(
        self, latents: Tensor, markers: Tensor, branches: Sequence[Branch], counts: list[int], turns: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        latent_parts = (part.split(counts) for part in self.gen.project(latents, turns[0]))
        marker_parts = (part.split(2) for part in self.und.project(markers, turns[1]))
        attended = []
        for branch, latent_q, latent_kv, marker_q, marker_kv in zip(
            branches, *latent_parts, *marker_parts, strict=True
        ):
            context = [run[self.index] for run in branch.runs]
            keys, values = torch.cat([*context, marker_kv, latent_kv]).chunk(2, -1)
            attended.append(attend(torch.cat([marker_q, latent_q]), keys, values))
        latents = self.gen.finish(latents, torch.cat([rows[2:] for rows in attended]))
        if not self.is_last:
            markers = self.und.finish(markers, torch.cat([rows[:2] for rows in attended]))
        return latents, markers


class Denoiser(nn.Module):
    def __init__(self, sizes: TransformerSizes, values: int) -> None:
        super().__init__()
        self.markers = nn.Parameter(torch.empty(2, sizes.width))
        self.layers = nn.ModuleList(Layer(sizes, index) for index in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width, sizes.eps)
        self.head = nn.Linear(sizes.width, values)

    def forward(self, canvases: Sequence[Tensor], branches: Sequence[Branch]) -> Sequence[Tensor]:
        """The velocity [tokens, values] of each embedded canvas [tokens, width] against the branch beside it."""
        counts = [len(canvas) for canvas in canvases]
        latents, markers = torch.cat(list(canvases)), self.markers.repeat(len(branches), 1)
        turns = [
            torch.cat([branch.turn.expand(count, -1, -1) for branch, count in zip(branches, rows, strict=True)])
            for rows in (counts, [2] * len(branches))
        ]
        for layer in self.layers:
            latents, markers = layer(latents, markers, branches, counts, turns)
        return self.head(self.norm(latents)).float().split(counts)

    def slots(self) -> dict[str, Slot]:
        slots = {f"{MODEL}.norm_moe_gen.weight": Slot.of(self.norm.weight), **module_slots("llm2vae.", self.head)}
        for layer in (module for module in self.layers if isinstance(module, Layer)):
            slots |= layer.und.slots(ExpertNames.of(layer.index, generates=False))
            slots |= layer.gen.slots(ExpertNames.of(layer.index, generates=True))
        return slots
