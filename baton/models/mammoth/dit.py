"""The diffusion transformer. The sequences of all jobs and branches lie end to end, and meet only in the products."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from baton.kernels.attention import Sequences
from baton.models.mammoth.qformer import ffn_slots
from baton.models.mammoth.sizes import DitSizes
from baton.models.nn.layers import GatedMlp, RmsNorm, sinusoids
from baton.models.nn.linear import Linear
from baton.models.nn.network import Block
from baton.models.weights import Slot, module_slots

PREFIX = "gen_transformer"
TIME_FREQUENCIES = 128


@dataclass(frozen=True)
class Branch:
    """A context after the context refiner. Nothing in it depends on the step."""

    context: Tensor  # [rows, width]
    cos_sin: Tensor  # float32 [rows and then patches, cos and sin, head_size / 2]


@dataclass(frozen=True)
class Packing:
    """How the sequences of one pass lie end to end."""

    sequences: Sequences
    cos_sin: Tensor
    jobs: Tensor  # [rows]: the index of each row's job

    @classmethod
    def of(cls, cos_sin: Sequence[Sequence[Tensor]], like: Tensor) -> "Packing":
        """Packs sequences, given the `cos_sin` of each, grouped by job. `like` gives the device."""
        numbers = torch.arange(len(cos_sin), device=like.device)
        job_rows = [sum(map(len, job)) for job in cos_sin]
        jobs = torch.cat([numbers[index].expand(rows) for index, rows in enumerate(job_rows)])
        flat = [sequence for job in cos_sin for sequence in job]
        return cls(Sequences.of([len(sequence) for sequence in flat], like), torch.cat(flat), jobs)


def rope_cos_sin(context_rows: int, rows: int, columns: int, axes: Sequence[int]) -> Tensor:
    """Rope's cosines and sines for a context and then its image: [context_rows + patches, 2, head_size / 2].

    Context row i stands at (i, i, i), and the patch in row r, column k at (context_rows, r, k).
    """
    with torch.device("cpu"):
        patches = torch.cartesian_prod(torch.tensor([context_rows]), torch.arange(rows), torch.arange(columns))
        positions = torch.cat([torch.arange(context_rows)[:, None].expand(-1, 3), patches])
        rates = [10000 ** -(torch.arange(0, size, 2, dtype=torch.float64) / size) for size in axes]
        angles = torch.cat([positions[:, axis, None] * rate for axis, rate in enumerate(rates)], 1)
        return torch.stack([angles.cos(), angles.sin()], 1).float()


def rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """Applies rope to [tokens, heads, head_size]. Channel 2j pairs with 2j + 1."""
    even, odd = heads.unflatten(2, (-1, 2)).unbind(3)
    cos, sin = cos_sin.split(1, 1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], 3).flatten(2).to(heads.dtype)


class DitBlock(Block):
    """A block with a norm before and after both attention and the MLP. If modulated, the time scales and gates them."""

    def __init__(self, sizes: DitSizes, is_modulated: bool) -> None:
        super().__init__()
        self.head_size = sizes.head_size
        self.head_counts = [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        self.modulation = Linear(sizes.time_width, 4 * sizes.width) if is_modulated else None
        self.norm1, self.norm2, self.ffn_norm1, self.ffn_norm2 = (RmsNorm(sizes.width, sizes.eps) for _ in range(4))
        self.qkv = Linear(sizes.width, sum(self.head_counts) * sizes.head_size, bias=False)
        self.norm_q, self.norm_k = (RmsNorm(sizes.head_size, 1e-5) for _ in range(2))
        self.out = Linear(sizes.width, sizes.width, bias=False)
        self.mlp = GatedMlp(sizes.width, sizes.mlp_width)

    def forward(self, hidden: Tensor, packing: Packing, times: Tensor | None = None) -> Tensor:
        """Runs the block on [rows, width]. `times` is [jobs, time_width], after its activation."""
        factors = hidden.new_ones(1, 4, hidden.shape[1])
        if self.modulation is not None:
            scale1, gate1, scale2, gate2 = self.modulation(times).chunk(4, 1)
            factors = torch.stack([1 + scale1, gate1.tanh(), 1 + scale2, gate2.tanh()], 1)
        attended, _ = packing.sequences.attend(*self.project(hidden, packing.cos_sin, factors, packing.jobs))
        return self.in_pieces(partial(self.finish, factors), hidden, attended.flatten(1), packing.jobs)

    def project(self, hidden: Tensor, cos_sin: Tensor, factors: Tensor, jobs: Tensor) -> tuple[Tensor, ...]:
        heads = self.qkv(self.norm1(hidden) * factors[jobs, 0]).unflatten(1, (-1, self.head_size))
        queries, keys, values = heads.split(self.head_counts, 1)
        return rotate(self.norm_q(queries), cos_sin), rotate(self.norm_k(keys), cos_sin), values

    def finish(self, factors: Tensor, hidden: Tensor, attended: Tensor, jobs: Tensor) -> Tensor:
        hidden = torch.addcmul(hidden, self.norm2(self.out(attended)), factors[jobs, 1])
        mixed = self.mlp(self.ffn_norm1(hidden) * factors[jobs, 2])
        return torch.addcmul(hidden, self.ffn_norm2(mixed), factors[jobs, 3])

    def slots(self, name: str) -> dict[str, Slot]:
        norms = {
            "norm1.norm" if self.modulation else "norm1": self.norm1,
            "attn.norm_q": self.norm_q,
            "attn.norm_k": self.norm_k,
            "norm2": self.norm2,
            "ffn_norm1": self.ffn_norm1,
            "ffn_norm2": self.ffn_norm2,
        }
        rows = [count * self.head_size for count in self.head_counts]
        return {
            **{f"{name}.{part}.weight": Slot.of(norm.weight) for part, norm in norms.items()},
            **(self.modulation.slots([f"{name}.norm1.linear"]) if self.modulation else {}),
            **self.qkv.slots([f"{name}.attn.to_{part}" for part in "qkv"], rows),
            **self.out.slots([f"{name}.attn.to_out.0"]),
            **ffn_slots(f"{name}.feed_forward", self.mlp),
        }


class Dit(nn.Module):
    """Predicts an image's velocity. Context and patches each pass a refiner of their own, then the layers together."""

    def __init__(self, sizes: DitSizes, context_width: int) -> None:
        super().__init__()
        self.sizes = sizes
        values = sizes.channels * sizes.patch**2
        self.time_in = nn.Linear(2 * TIME_FREQUENCIES, sizes.time_width)
        self.time_out = nn.Linear(sizes.time_width, sizes.time_width)
        self.caption_embedder = nn.Sequential(RmsNorm(context_width, sizes.eps), nn.Linear(context_width, sizes.width))
        self.x_embedder = nn.Linear(values, sizes.width)
        self.context_refiner = nn.ModuleList(DitBlock(sizes, is_modulated=False) for _ in range(sizes.refiner_layers))
        self.noise_refiner = nn.ModuleList(DitBlock(sizes, is_modulated=True) for _ in range(sizes.refiner_layers))
        self.layers = nn.ModuleList(DitBlock(sizes, is_modulated=True) for _ in range(sizes.layers))
        self.out_scale = nn.Linear(sizes.time_width, sizes.width)
        self.head = nn.Linear(sizes.width, values)

    def embed_times(self, times: Tensor) -> Tensor:
        """Embeds [times] as [times, time_width], with the activation that all users of the embedding apply."""
        waves = sinusoids(self.sizes.time_scale * times, TIME_FREQUENCIES).to(self.head.weight)
        return silu(self.time_out(silu(self.time_in(waves))))

    def refine(self, context: Tensor, rows: int, columns: int) -> Branch:
        """Prepares a context [rows, context_width] for every step of an image with so many patches a side."""
        cos_sin = rope_cos_sin(len(context), rows, columns, self.sizes.rope_axes).to(context.device, non_blocking=True)
        hidden = self.caption_embedder(context)
        packing = Packing.of([[cos_sin[: len(hidden)]]], hidden)
        for block in self.context_refiner:
            hidden = block(hidden, packing)
        return Branch(hidden, cos_sin)

    def forward(
        self, latents: Sequence[Tensor], times: Tensor, branches: Sequence[Sequence[Branch]]
    ) -> list[list[Tensor]]:
        """Returns, for each job's patches [tokens, values], the velocity [tokens, values] of each of its branches."""
        counts = [len(latent) for latent in latents]
        hidden = self.x_embedder(torch.cat(list(latents)).to(times.dtype))
        # A job's branches differ here only by one offset of all positions, which attention does not see.
        packing = Packing.of([[job[0].cos_sin[-count:]] for job, count in zip(branches, counts, strict=True)], hidden)
        for block in self.noise_refiner:
            hidden = block(hidden, packing, times)

        hidden = _join_branches(branches, hidden.split(counts))
        packing = Packing.of([[branch.cos_sin for branch in job] for job in branches], hidden)
        for block in self.layers:
            hidden = block(hidden, packing, times)

        hidden = layer_norm(hidden, hidden.shape[1:], eps=1e-6) * (1 + self.out_scale(times))[packing.jobs]
        sequences = iter(self.head(hidden).float().split(packing.sequences.lengths))
        return [[next(sequences)[-count:] for _ in job] for job, count in zip(branches, counts, strict=True)]

    def slots(self) -> dict[str, Slot]:
        modules = {
            "time_caption_embed.timestep_embedder.linear_1": self.time_in,
            "time_caption_embed.timestep_embedder.linear_2": self.time_out,
            "time_caption_embed.caption_embedder": self.caption_embedder,
            "x_embedder": self.x_embedder,
            "norm_out.linear_1": self.out_scale,
            "norm_out.linear_2": self.head,
        }
        slots: dict[str, Slot] = {}
        for name, module in modules.items():
            slots |= module_slots(f"{PREFIX}.{name}.", module)
        for name, module in self.named_modules(prefix=PREFIX):
            if isinstance(module, DitBlock):
                slots |= module.slots(name)
        return slots


def _join_branches(branches: Sequence[Sequence[Branch]], patches: Sequence[Tensor]) -> Tensor:
    """Lays out a sequence for each branch of each job, end to end: the branch's context, then the job's patches."""
    parts = []
    for job_branches, job_patches in zip(branches, patches, strict=True):
        for branch in job_branches:
            parts += [branch.context, job_patches]
    return torch.cat(parts)
