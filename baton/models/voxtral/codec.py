"""The parts of the codec. All are causal, and take and give [batch, steps, width]."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv_transpose1d, scaled_dot_product_attention

from baton.models.nn.layers import RmsNorm
from baton.models.nn.past import Past
from baton.models.voxtral.layer import Layer
from baton.models.voxtral.sizes import CodecSizes, CodeSizes
from baton.models.weights import Slot, module_slots

PREFIX = "audio_tokenizer"
QUERY_TILE = 256


class Conv(nn.Module):
    """A causal convolution. Its weight is stored as a direction and a length, which `prepare` multiplies out.

    Before a stream's start it repeats the first step or, if it `reflects`, mirrors the first few.
    """

    def __init__(self, shape: tuple[int, int, int], stride: int = 1, reflects: bool = False) -> None:
        super().__init__()
        self.kernel = shape[2]
        self.stride = stride
        self.reflects = reflects
        self.length = nn.Parameter(torch.empty(shape[0], 1, 1))
        self.weight = nn.Parameter(torch.empty(shape))

    @torch.no_grad()
    def prepare(self) -> None:
        self.weight.mul_(self.length / self.weight.float().norm(dim=(1, 2), keepdim=True))

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        count = self.kernel - self.stride
        padding = chunk[:, 1 : count + 1].flip(1) if self.reflects else chunk[:, :1].expand(-1, count, -1)
        joined = past.extend(chunk, padding)
        missing = -chunk.shape[1] % self.stride  # steps, to make up a whole stride
        if missing:
            joined = torch.cat([joined, chunk[:, -1:].expand(-1, missing, -1)], 1)
        return conv1d(joined.transpose(1, 2), self.weight, stride=self.stride).transpose(1, 2)

    def slots(self, prefix: str) -> dict[str, Slot]:
        name = f"{prefix}.conv.parametrizations.weight.original"
        return {f"{name}0": Slot.of(self.length), f"{name}1": Slot.of(self.weight)}


class UpConv(Conv):
    """A causal transposed convolution, which makes `stride` steps of each one."""

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        batch, steps, width = chunk.shape
        count = (self.kernel - 1) // self.stride
        joined = past.extend(chunk, chunk.new_zeros(batch, count, width))
        spread = conv_transpose1d(joined.transpose(1, 2), self.weight, stride=self.stride).transpose(1, 2)
        return spread[:, count * self.stride : (count + steps) * self.stride]


class CodecLayer(Layer):
    """A transformer layer with sliding-window attention, whose two outputs have learned scales."""

    def __init__(self, sizes: CodecSizes) -> None:
        super().__init__(sizes.stack)
        self.q_norm, self.k_norm = (RmsNorm(width, sizes.qk_eps) for width in self.widths[:2])  # over all heads
        self.attention_scale = nn.Parameter(torch.empty(sizes.stack.width))
        self.mlp_scale = nn.Parameter(torch.empty(sizes.stack.width))

    def forward(self, chunk: Tensor, past: Past, window: int, biases: list[Tensor]) -> Tensor:
        """Attends a tile of QUERY_TILE queries at a time. `biases` has one attention bias for each tile."""
        queries, keys, values = self.project(chunk)
        keys_values = torch.cat([self.k_norm(keys), values], -1)
        padding = keys_values.new_zeros(len(keys_values), window, keys_values.shape[2])
        keys, values = self.heads(past.extend(keys_values, padding)).chunk(2, 1)
        attended = []
        for index, tile in enumerate(self.heads(self.q_norm(queries)).split(QUERY_TILE, 2)):
            near = slice(index * QUERY_TILE, (index + 1) * QUERY_TILE + window)
            attended.append(
                scaled_dot_product_attention(tile, keys[:, :, near], values[:, :, near], biases[index], enable_gqa=True)
            )
        chunk = torch.addcmul(chunk, self.attention_scale, self.out(torch.cat(attended, 2).transpose(1, 2).flatten(2)))
        return torch.addcmul(chunk, self.mlp_scale, self.mlp(chunk))

    def slots(self, prefix: str) -> dict[str, Slot]:
        return super().slots(prefix) | {
            **module_slots(f"{prefix}.attention.q_norm.", self.q_norm),
            **module_slots(f"{prefix}.attention.k_norm.", self.k_norm),
            f"{prefix}.attention_scale": Slot.of(self.attention_scale),
            f"{prefix}.ffn_scale": Slot.of(self.mlp_scale),
        }


class CodecStack(nn.Module):
    """Layers in which a step sees itself and `window` steps before it."""

    def __init__(self, sizes: CodecSizes, layers: int, window: int) -> None:
        super().__init__()
        self.heads, self.window = sizes.stack.heads, window
        self.layers = nn.ModuleList(CodecLayer(sizes) for _ in range(layers))

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        tiles = torch.arange(chunk.shape[1], device=chunk.device).split(QUERY_TILE)
        biases = [self._bias(tile, past.steps_done(chunk)).to(chunk.dtype) for tile in tiles]
        for layer in self.layers:
            chunk = layer(chunk, past, self.window, biases)
        return chunk

    def _bias(self, queries: Tensor, done: Tensor) -> Tensor:
        """The ALiBi bias and mask of one tile: [batch, heads, queries, window + queries].

        Unlike in the usual ALiBi, the first head's slope is 1.
        """
        keys = queries[0] + torch.arange(-self.window, len(queries), device=queries.device)
        distances = queries[:, None] - keys
        slopes = 2 ** (-8 / self.heads * torch.arange(self.heads, dtype=torch.float32, device=queries.device))
        is_visible = (distances >= 0) & (distances <= self.window) & (done + keys >= 0)[:, None, None]
        return torch.where(is_visible, -slopes[:, None, None] * distances, -torch.inf)

    def slots(self, prefix: str) -> dict[str, Slot]:
        slots: dict[str, Slot] = {}
        for index, layer in enumerate(layer for layer in self.layers if isinstance(layer, CodecLayer)):
            slots |= layer.slots(f"{prefix}.layers.{index}")
        return slots


class CodecHalf(nn.Module):
    """The encoder or the decoder: a chain of blocks, and the semantic codebook."""

    def __init__(self, sizes: CodecSizes, codes: CodeSizes, blocks: dict[str, Conv | CodecStack]) -> None:
        super().__init__()
        self._blocks_by_name = blocks
        self.blocks = nn.ModuleList(blocks.values())
        self.codebook = nn.Parameter(torch.empty(codes.semantic, sizes.semantic_width))
        self.usage = nn.Parameter(torch.empty(codes.semantic))

    @torch.no_grad()
    def prepare(self) -> None:
        """Works out the codebook and the convolutions' weights in place. Call it once, after they are loaded."""
        self.codebook.div_(self.usage.clamp(min=1e-5)[:, None])
        for block in self.blocks:
            if isinstance(block, Conv):
                block.prepare()

    def run(self, chunk: Tensor, past: Past) -> Tensor:
        for block in self.blocks:
            chunk = block(chunk, past)
        return chunk

    def slots(self) -> dict[str, Slot]:
        slots = {
            f"{PREFIX}.quantizer.semantic_codebook.embedding_sum": Slot.of(self.codebook),
            f"{PREFIX}.quantizer.semantic_codebook.cluster_usage": Slot.of(self.usage),
        }
        for name, block in self._blocks_by_name.items():
            slots |= block.slots(f"{PREFIX}.{name}")
        return slots
