"""The transformer as the diffusion stage runs it: canvases of any sizes, each against a fixed context, in one pass.

A canvas is its latent tokens, which use the generation expert, and two markers, which use the understanding expert.
The two kinds stay in separate tensors and meet only in attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from baton.kernels.attention import Sequences
from baton.models.bagel.names import MODEL, ExpertNames
from baton.models.bagel.sizes import TransformerSizes
from baton.models.nn.layers import GatedMlp, RmsNorm
from baton.models.nn.linear import Linear
from baton.models.nn.network import Block
from baton.models.painter import Context
from baton.models.weights import Slot, module_slots


@dataclass(frozen=True)
class Branch:
    """A context, ready for a canvas to be evaluated against it."""

    runs: list[list[tuple[Tensor, Tensor]]]  # by layer; views of keys and of values, [1, kv_heads, tokens, head_size]
    cos_sin: Tensor  # [cos and sin, head_size]: the whole canvas has one rope position

    @classmethod
    def of(cls, context: Context, sizes: TransformerSizes, like: Tensor) -> "Branch":
        """Makes views of the context's keys and values. `like` gives the device and dtype."""
        halves = [run.transpose(1, 2)[:, None].chunk(2, -1) for run in context.runs]
        runs = [[(keys[layer], values[layer]) for keys, values in halves] for layer in range(sizes.layers)]
        return cls(runs, rope_cos_sin(context.rope, sizes).to(like, non_blocking=True))


@dataclass(frozen=True)
class Packing:
    """How the branches of one pass lie end to end."""

    branches: Sequence[Branch]
    counts: list[int]  # of each branch's latent tokens
    sequences: Sequences  # each is a branch's markers, then its latent tokens
    latent_cos_sin: Tensor
    marker_cos_sin: Tensor


def rope_cos_sin(position: int, sizes: TransformerSizes) -> Tensor:
    """Rope's cosines and sines at one position, [2, head_size].

    The sines of the first half are negated, so that `rotate` needs no split.
    """
    exponents = torch.arange(0, sizes.head_size, 2, dtype=torch.float32, device="cpu") / sizes.head_size
    angles = position * (1 / sizes.rope_theta**exponents)
    return torch.stack([angles.cos().repeat(2), torch.cat([-angles.sin(), angles.sin()])])


def rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """Applies rope to [tokens, heads, head_size], from [tokens, 2, head_size].

    Channel j pairs with j + head_size / 2.
    """
    return torch.addcmul(heads * cos_sin[:, :1], heads.roll(heads.shape[-1] // 2, -1), cos_sin[:, 1:])


class Expert(Block):
    """One expert's weights in one layer: all that comes before and after the attention, which the experts share."""

    def __init__(self, sizes: TransformerSizes) -> None:
        super().__init__()
        self.head_counts = [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        self.head_size = sizes.head_size
        self.attention_norm = RmsNorm(sizes.width, sizes.eps)
        self.qkv = Linear(sizes.width, sum(self.head_counts) * sizes.head_size)
        self.q_norm = RmsNorm(sizes.head_size, sizes.eps)
        self.k_norm = RmsNorm(sizes.head_size, sizes.eps)
        self.out = Linear(sizes.width, sizes.width, bias=False)
        self.mlp_norm = RmsNorm(sizes.width, sizes.eps)
        self.mlp = GatedMlp(sizes.width, sizes.mlp_width)

    def project(self, hidden: Tensor, cos_sin: Tensor) -> Tensor:
        """Returns the input of attention: [tokens, the heads of queries then keys then values, head_size]."""
        heads = self.qkv(self.attention_norm(hidden)).unflatten(1, (-1, self.head_size))
        queries, keys, values = heads.split(self.head_counts, 1)
        return torch.cat([rotate(self.q_norm(queries), cos_sin), rotate(self.k_norm(keys), cos_sin), values], 1)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """Runs the output projection and the MLP on the result of attention."""
        hidden = hidden + self.out(attended)
        return hidden + self.mlp(self.mlp_norm(hidden))

    def slots(self, names: ExpertNames) -> dict[str, Slot]:
        return {
            names.attention_norm: Slot.of(self.attention_norm.weight),
            **self.qkv.slots(names.qkv, [count * self.head_size for count in self.head_counts]),
            names.q_norm: Slot.of(self.q_norm.weight),
            names.k_norm: Slot.of(self.k_norm.weight),
            **self.out.slots([names.out]),
            names.mlp_norm: Slot.of(self.mlp_norm.weight),
            **self.mlp.slots(names.gate_up, names.down),
        }


class Layer(nn.Module):
    def __init__(self, sizes: TransformerSizes, index: int) -> None:
        super().__init__()
        self.index, self.is_last = index, index == sizes.layers - 1
        self.und, self.gen = Expert(sizes), Expert(sizes)

    def forward(self, latents: Tensor, markers: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        # The many rows go first, since a compiler tunes its kernels on the first call.
        latent_heads = self.gen.project(latents, packing.latent_cos_sin).split(packing.counts)
        marker_heads = self.und.project(markers, packing.marker_cos_sin).split(2)
        pairs = zip(marker_heads, latent_heads, strict=True)
        queries, keys, values = torch.cat([part for pair in pairs for part in pair]).split(self.gen.head_counts, 1)
        contexts = [branch.runs[self.index] for branch in packing.branches]
        attended = packing.sequences.attend_with_context(queries, keys, values, contexts)
        # The parts alternate: a branch's two markers, then its latent tokens.
        parts = attended.split([rows for count in packing.counts for rows in (2, count)])
        latents = self.gen.in_pieces(self.gen.finish, latents, torch.cat(parts[1::2]))
        if not self.is_last:
            markers = self.und.finish(markers, torch.cat(parts[::2]))
        return latents, markers


class Denoiser(nn.Module):
    """Predicts the velocity of noisy latent tokens. `values` is how many numbers one token's patch holds."""

    def __init__(self, sizes: TransformerSizes, values: int) -> None:
        super().__init__()
        self.markers = nn.Parameter(torch.empty(2, sizes.width))
        self.layers = nn.ModuleList(Layer(sizes, index) for index in range(sizes.layers))
        self.norm = RmsNorm(sizes.width, sizes.eps)
        self.head = nn.Linear(sizes.width, values)

    def forward(self, canvases: Sequence[Tensor], branches: Sequence[Branch]) -> Sequence[Tensor]:
        """The velocity [tokens, values] of each embedded canvas [tokens, width] against the branch beside it."""
        counts = [len(canvas) for canvas in canvases]
        latents = torch.cat(list(canvases))
        markers = self.markers.repeat(len(branches), 1)
        latent_cos_sin = _cos_sin_by_row(branches, counts)
        marker_cos_sin = _cos_sin_by_row(branches, [2] * len(branches))
        sequences = Sequences.of([2 + count for count in counts], latents)
        packing = Packing(branches, counts, sequences, latent_cos_sin, marker_cos_sin)
        for layer in self.layers:
            latents, markers = layer(latents, markers, packing)
        return self.head(self.norm(latents)).float().split(counts)

    def slots(self) -> dict[str, Slot]:
        slots = {f"{MODEL}.norm_moe_gen.weight": Slot.of(self.norm.weight), **module_slots("llm2vae.", self.head)}
        for layer in (module for module in self.layers if isinstance(module, Layer)):
            slots |= layer.und.slots(ExpertNames.of(layer.index, generates=False))
            slots |= layer.gen.slots(ExpertNames.of(layer.index, generates=True))
        return slots


def _cos_sin_by_row(branches: Sequence[Branch], counts: Sequence[int]) -> Tensor:
    """Repeats each branch's `cos_sin` for its count of rows: [rows, 2, head_size]."""
    return torch.cat([branch.cos_sin.expand(count, -1, -1) for branch, count in zip(branches, counts, strict=True)])
