"""The diffusion transformer. The sequences of all jobs and branches lie end to end, and meet only in the products."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from baton.models.layers import GatedMlp, attend, sinusoids
from baton.models.mammoth.qformer import ffn_slots
from baton.models.mammoth.sizes import DitSizes
from baton.models.weights import Slot, fused_slots, module_slots

PREFIX, TIME_FREQUENCIES = "gen_transformer", 128


@dataclass(frozen=True)
class Branch:
    """A context, refined. Nothing in it depends on the step."""

    context: Tensor  # [rows, width]
    turns: Tensor  # complex [rows and then patches, 1, head_size / 2]


@dataclass(frozen=True)
class Packing:
    lengths: list[int]  # of each sequence
    turns: Tensor
    job_rows: list[int]  # how many consecutive rows each job has


def rope_turns(context_rows: int, rows: int, columns: int, axes: Sequence[int]) -> Tensor:
    """Context row i stands at (i, i, i), and the patch in row r, column k at (context_rows, r, k)."""
    with torch.device("cpu"):
        patches = torch.cartesian_prod(torch.tensor([context_rows]), torch.arange(rows), torch.arange(columns))
        positions = torch.cat([torch.arange(context_rows)[:, None].expand(-1, 3), patches])
        rates = [10000 ** -(torch.arange(0, size, 2, dtype=torch.float64) / size) for size in axes]
        angles = torch.cat([positions[:, axis, None] * rate for axis, rate in enumerate(rates)], 1)
        return torch.polar(torch.ones_like(angles), angles).to(torch.complex64)[:, None]


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Channel 2j pairs with 2j + 1."""
    pairs = torch.view_as_complex(heads.float().unflatten(2, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(2).to(heads.dtype)


class Block(nn.Module):
    def __init__(self, sizes: DitSizes, is_modulated: bool) -> None:
        super().__init__()
        self.head_size, self.head_counts = sizes.head_size, [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        self.modulation = nn.Linear(sizes.time_width, 4 * sizes.width) if is_modulated else None
        self.norm1, self.norm2, self.ffn_norm1, self.ffn_norm2 = (nn.RMSNorm(sizes.width, sizes.eps) for _ in range(4))
        self.qkv = nn.Linear(sizes.width, sum(self.head_counts) * sizes.head_size, bias=False)
        self.norm_q, self.norm_k = (nn.RMSNorm(sizes.head_size, 1e-5) for _ in range(2))
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.mlp = GatedMlp(sizes.width, sizes.mlp_width)

    def forward(self, hidden: Tensor, packing: Packing, times: Tensor | None = None) -> Tensor:
        """`times` is [jobs, time_width], after its activation."""
        if self.modulation is None:
            hidden = hidden + self.norm2(self._attend(self.norm1(hidden), packing))
            return hidden + self.ffn_norm2(self.mlp(self.ffn_norm1(hidden)))
        scale1, gate1, scale2, gate2 = self.modulation(times).chunk(4, 1)
        attended = self._attend(_scale_by_job(self.norm1(hidden), 1 + scale1, packing.job_rows), packing)
        hidden = hidden + _scale_by_job(self.norm2(attended), gate1.tanh(), packing.job_rows)
        mixed = self.mlp(_scale_by_job(self.ffn_norm1(hidden), 1 + scale2, packing.job_rows))
        return hidden + _scale_by_job(self.ffn_norm2(mixed), gate2.tanh(), packing.job_rows)

    def _attend(self, hidden: Tensor, packing: Packing) -> Tensor:
        queries, keys, values = self.qkv(hidden).unflatten(1, (-1, self.head_size)).split(self.head_counts, 1)
        parts = rotate(self.norm_q(queries), packing.turns), rotate(self.norm_k(keys), packing.turns), values
        return self.out(torch.cat(list(map(attend, *(part.split(packing.lengths) for part in parts)))))

    def slots(self, name: str) -> dict[str, Slot]:
        modules = {
            **(
                {"norm1.linear": self.modulation, "norm1.norm": self.norm1}
                if self.modulation
                else {"norm1": self.norm1}
            ),
            **{"attn.norm_q": self.norm_q, "attn.norm_k": self.norm_k, "attn.to_out.0": self.out},
            **{"norm2": self.norm2, "ffn_norm1": self.ffn_norm1, "ffn_norm2": self.ffn_norm2},
        }
        rows = [count * self.head_size for count in self.head_counts]
        slots = fused_slots([f"{name}.attn.to_{part}" for part in "qkv"], rows, self.qkv)
        for part, module in modules.items():
            slots |= module_slots(f"{name}.{part}.", module)
        return slots | ffn_slots(f"{name}.feed_forward", self.mlp)


def _scale_by_job(hidden: Tensor, factors: Tensor, job_rows: list[int]) -> Tensor:
    """In place, so that no factor is spread over its job's rows in memory."""
    for rows, factor in zip(hidden.split(job_rows), factors, strict=True):
        rows *= factor
    return hidden


class Dit(nn.Module):
    def __init__(self, sizes: DitSizes, context_width: int) -> None:
        super().__init__()
        self.sizes, values = sizes, sizes.channels * sizes.patch**2
        self.time_in, self.time_out = (
            nn.Linear(2 * TIME_FREQUENCIES, sizes.time_width),
            nn.Linear(sizes.time_width, sizes.time_width),
        )
        self.caption_embedder = nn.Sequential(
            nn.RMSNorm(context_width, sizes.eps), nn.Linear(context_width, sizes.width)
        )
        self.x_embedder = nn.Linear(values, sizes.width)
        self.context_refiner = nn.ModuleList(Block(sizes, is_modulated=False) for _ in range(sizes.refiner_layers))
        self.noise_refiner = nn.ModuleList(Block(sizes, is_modulated=True) for _ in range(sizes.refiner_layers))
        self.layers = nn.ModuleList(Block(sizes, is_modulated=True) for _ in range(sizes.layers))
        self.out_scale, self.head = nn.Linear(sizes.time_width, sizes.width), nn.Linear(sizes.width, values)

    def embed_times(self, times: Tensor) -> Tensor:
        waves = sinusoids(self.sizes.time_scale * times, TIME_FREQUENCIES).to(self.head.weight)
        return silu(self.time_out(silu(self.time_in(waves))))

    def refine(self, context: Tensor, rows: int, columns: int) -> Branch:
        turns = rope_turns(len(context), rows, columns, self.sizes.rope_axes).to(context.device)
        hidden = self.caption_embedder(context)
        for block in self.context_refiner:
            hidden = block(hidden, Packing([len(hidden)], turns[: len(hidden)], [len(hidden)]))
        return Branch(hidden, turns)

    def forward(self, latents: Sequence[Tensor], times: Tensor, branches: Sequence[Sequence[Branch]]) -> list[Tensor]:
        """For each job, from its patches [tokens, values]: its velocities [branches, tokens, values]."""
        counts = [len(latent) for latent in latents]
        # A job's branches differ here only by one offset of all positions, which attention does not see.
        packing = Packing(
            counts, torch.cat([job[0].turns[-count:] for job, count in zip(branches, counts, strict=True)]), counts
        )
        hidden = self.x_embedder(torch.cat(list(latents)).to(times.dtype))
        for block in self.noise_refiner:
            hidden = block(hidden, packing, times)

        pairs = [
            (branch, patches) for job, patches in zip(branches, hidden.split(counts), strict=True) for branch in job
        ]
        hidden = torch.cat([part for branch, patches in pairs for part in (branch.context, patches)])
        job_rows = [sum(len(branch.turns) for branch in job) for job in branches]
        packing = Packing(
            [len(branch.turns) for branch, _ in pairs], torch.cat([branch.turns for branch, _ in pairs]), job_rows
        )
        for block in self.layers:
            hidden = block(hidden, packing, times)

        hidden = _scale_by_job(layer_norm(hidden, hidden.shape[1:], eps=1e-6), 1 + self.out_scale(times), job_rows)
        sequences = iter(self.head(hidden).float().split(packing.lengths))
        return [
            torch.stack([next(sequences)[-count:] for _ in job]) for job, count in zip(branches, counts, strict=True)
        ]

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
            slots |= module.slots(name) if isinstance(module, Block) else {}
        return slots
