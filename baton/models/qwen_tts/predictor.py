"""Samples a frame's codes from the talker's hidden state. Its shapes follow from the batch alone, for a CUDA graph."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, scaled_dot_product_attention

from baton.models.nn.layers import RmsNorm
from baton.models.nn.linear import Linear
from baton.models.qwen_tts.layer import Layer, rope_turns, rotate
from baton.models.qwen_tts.sizes import Stack, Talker
from baton.models.weights import Slot, module_slots

PREFIX = "talker.code_predictor"


def sample(logits: Tensor, rule: Tensor, chance: Tensor) -> Tensor:
    """Picks a code for each row. `rule` has its temperature, top-k and top-p, and `chance` a number in [0, 1)."""
    temperature, top_k, top_p = rule.split(1, 1)
    order = logits.argsort(dim=1, descending=True)
    ranked = logits.gather(1, order)
    ranks = torch.arange(ranked.shape[1], device=ranked.device)
    shares = (ranked / temperature).masked_fill(ranks >= top_k, -torch.inf).softmax(1)
    sums = shares.masked_fill(shares.cumsum(1) - shares >= top_p, 0).cumsum(1)
    return order.gather(1, (sums < chance[:, None] * sums[:, -1:]).sum(1, keepdim=True))[:, 0]


class PredictorLayer(Layer):
    def __init__(self, sizes: Stack) -> None:
        super().__init__(sizes)
        self.q_norm, self.k_norm = (RmsNorm(sizes.head_dim, sizes.rms_norm_eps) for _ in range(2))

    def forward(self, hidden: Tensor, turns: tuple[Tensor, Tensor], cache: Tensor) -> Tensor:
        """Runs the last steps of `cache`, [keys and values, batch, steps, heads, head_size], and fills them in."""
        queries, keys, values = self.project(hidden)
        steps = hidden.shape[1]
        cache[0, :, -steps:], cache[1, :, -steps:] = rotate(self.k_norm(keys), turns), values
        asking = rotate(self.q_norm(queries), turns).transpose(1, 2)
        keys, values = cache.transpose(2, 3)
        attended = scaled_dot_product_attention(asking, keys, values, is_causal=steps > 1, enable_gqa=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))

    def slots(self, name: str) -> dict[str, Slot]:
        norms = {"q_norm": self.q_norm, "k_norm": self.k_norm}
        return super().slots(name) | {f"{name}.self_attn.{part}.weight": Slot.of(norms[part].weight) for part in norms}


class Predictor(nn.Module):
    """The talker's head for the first code, the transformer for the others, and the embeddings of all."""

    def __init__(self, talker: Talker) -> None:
        super().__init__()
        self.sizes = sizes = talker.code_predictor_config
        self._counts = [talker.vocab_size, *[sizes.vocab_size] * (talker.num_code_groups - 1)]
        self.table = nn.Parameter(torch.empty(sum(self._counts), talker.hidden_size))  # of all groups, end to end
        self._starts = [sum(self._counts[:group]) for group in range(len(self._counts))]
        self.starts: Tensor
        self.register_buffer("starts", torch.tensor(self._starts), persistent=False)
        self.first_head = Linear(talker.hidden_size, talker.vocab_size, bias=False)
        is_narrower = sizes.hidden_size != talker.hidden_size
        self.narrow = Linear(talker.hidden_size, sizes.hidden_size) if is_narrower else nn.Identity()
        self._layers = [PredictorLayer(sizes) for _ in range(sizes.num_hidden_layers)]
        self.layers = nn.ModuleList(self._layers)
        self.norm = RmsNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.heads = nn.ModuleList(Linear(sizes.hidden_size, sizes.vocab_size, bias=False) for _ in self._counts[1:])

    def embed(self, codes: Tensor) -> Tensor:
        """Embeds [rows, groups] as [rows, width]: the sum over those codes of a row that are not negative."""
        return (embedding(codes.clamp(min=0) + self.starts, self.table) * (codes >= 0)[..., None]).sum(1)

    def forward(self, hidden: Tensor, is_used: Tensor, is_banned: Tensor, sampling: Tensor, chances: Tensor) -> Tensor:
        """Returns codes [batch, groups], or -1 for a row that was not finite. Both masks are over the first code."""
        penalty, first_rule, rule = sampling.split([1, 3, 3], 1)
        logits = self.first_head(hidden).float()
        total = logits.sum(1)
        penalised = torch.where(is_used, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        codes = [sample(penalised.masked_fill(is_banned, -torch.inf), first_rule, chances[:, 0])]

        groups, sizes = len(self._counts), self.sizes
        caches = hidden.new_empty(len(self.layers), 2, len(hidden), groups, sizes.num_key_value_heads, sizes.head_dim)
        cos, sin = (
            part.to(hidden.dtype) for part in rope_turns(torch.arange(groups, device=hidden.device)[:, None], sizes)
        )
        for group, head in enumerate(self.heads):
            new = embedding(codes[-1] + self._starts[group], self.table)[:, None]
            rows = self.narrow(new if group else torch.cat([hidden[:, None], new], 1))
            steps = slice(group + 2 - rows.shape[1], group + 2)
            for layer, cache in zip(self.layers, caches[:, :, :, : steps.stop], strict=True):
                rows = layer(rows, (cos[steps], sin[steps]), cache)
            logits = head(self.norm(rows[:, -1])).float()
            total = total + logits.sum(1)
            codes.append(sample(logits, rule, chances[:, group + 1]))
        return torch.where(total.isfinite()[:, None], torch.stack(codes, 1), -1)

    def slots(self) -> dict[str, Slot]:
        first, *others = self.table.detach().split(self._counts)
        slots = {
            "talker.model.codec_embedding.weight": Slot.of(first),
            **self.first_head.slots(["talker.codec_head"]),
            **module_slots(f"{PREFIX}.small_to_mtp_projection.", self.narrow),
            **module_slots(f"{PREFIX}.model.norm.", self.norm),
            **module_slots(f"{PREFIX}.lm_head.", self.heads),
            **{f"{PREFIX}.model.codec_embedding.{group}.weight": Slot.of(table) for group, table in enumerate(others)},
        }
        for index, layer in enumerate(self._layers):
            slots |= layer.slots(f"{PREFIX}.model.layers.{index}")
        return slots
