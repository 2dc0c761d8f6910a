"""The layers of the codec's decoder. Each takes [batch, steps, width] and the streams' `Past`, and looks only back."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from baton.models.nn.layers import RmsNorm
from baton.models.nn.past import Past
from baton.models.qwen_tts.layer import Layer, rope_turns, rotate
from baton.models.qwen_tts.sizes import Decoder
from baton.models.weights import Slot, module_slots


def with_past(chunk: Tensor, past: Past, steps: int) -> Tensor:
    """The chunk after so many of the steps before it, which are zeros at a stream's start."""
    return past.extend(chunk, chunk.new_zeros(len(chunk), steps, chunk.shape[2])) if steps else chunk


class Conv(nn.Module):
    def __init__(self, given: int, made: int, kernel: int, dilation: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.conv, self._reach = (
            nn.Conv1d(given, made, kernel, dilation=dilation, groups=groups),
            (kernel - 1) * dilation,
        )

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        return self.conv(with_past(chunk, past, self._reach).mT).mT


class UpConv(nn.Module):
    """Makes `rate` steps of each one. With an `overlap` of 1, the step before adds to them."""

    def __init__(self, given: int, made: int, rate: int, overlap: int) -> None:
        super().__init__()
        self.conv, self._rate, self._overlap = (
            nn.ConvTranspose1d(given, made, (1 + overlap) * rate, rate),
            rate,
            overlap,
        )

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        made = self.conv(with_past(chunk, past, self._overlap).mT).mT
        return made.narrow(1, self._overlap * self._rate, chunk.shape[1] * self._rate)


class Snake(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha, self.beta = (nn.Parameter(torch.empty(width)) for _ in range(2))

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        return torch.addcdiv(chunk, (chunk * self.alpha.exp()).sin_().square_(), self.beta.exp() + 1e-9)


class Chain(nn.ModuleList):
    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        for layer in self:
            chunk = layer(chunk, past)
        return chunk


class ConvNext(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv, self.norm = Conv(width, width, 7, groups=width), nn.LayerNorm(width, 1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        return chunk + self.gamma * self.pwconv2(gelu(self.pwconv1(self.norm(self.dwconv(chunk, past)))))


class Residual(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.act1, self.conv1 = Snake(width), Conv(width, width, 7, dilation)
        self.act2, self.conv2 = Snake(width), Conv(width, width, 1)

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        return chunk + self.conv2(self.act2(self.conv1(self.act1(chunk, past), past), past), past)


class Level(nn.Module):
    """Raises the rate, and halves the width."""

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        residuals = (Residual(width // 2, dilation) for dilation in (1, 3, 9))
        self.block = Chain([Snake(width), UpConv(width, width // 2, rate, overlap=1), *residuals])

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        return self.block(chunk, past)


class WindowLayer(Layer):
    def __init__(self, sizes: Decoder) -> None:
        super().__init__(sizes)
        self.attention_scale, self.mlp_scale = (nn.Parameter(torch.empty(sizes.hidden_size)) for _ in range(2))

    def forward(self, hidden: Tensor, past: Past, turns: tuple[Tensor, Tensor], is_seen: Tensor) -> Tensor:
        queries, keys, values = self.project(hidden)
        new = torch.stack([rotate(keys, turns), values], 2)
        known = with_past(new.flatten(2), past, is_seen.shape[3] - hidden.shape[1]).unflatten(2, new.shape[2:])
        queries, keys, values = (part.transpose(1, 2) for part in (rotate(queries, turns), *known.unbind(2)))
        attended = scaled_dot_product_attention(queries, keys, values, attn_mask=is_seen, enable_gqa=True)
        hidden = hidden + self.attention_scale * self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp_scale * self.mlp(self.post_attention_layernorm(hidden))

    def slots(self, name: str) -> dict[str, Slot]:
        scales = {"self_attn": self.attention_scale, "mlp": self.mlp_scale}
        return super().slots(name) | {f"{name}.{part}_layer_scale.scale": Slot.of(scales[part]) for part in scales}


class Transformer(nn.Module):
    """Each frame attends to a window that ends in itself."""

    def __init__(self, sizes: Decoder) -> None:
        super().__init__()
        self.sizes, self._layers = sizes, [WindowLayer(sizes) for _ in range(sizes.num_hidden_layers)]
        self.input_proj, self.layers = nn.Linear(sizes.latent_dim, sizes.hidden_size), nn.ModuleList(self._layers)
        self.norm = RmsNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.output_proj = nn.Linear(sizes.hidden_size, sizes.latent_dim)

    def forward(self, chunk: Tensor, past: Past) -> Tensor:
        window = self.sizes.sliding_window
        of_keys = past.steps_done(chunk) + torch.arange(1 - window, chunk.shape[1], device=chunk.device)
        positions = of_keys[:, window - 1 :, None]
        distances = positions - of_keys[:, None]
        is_seen = (distances >= 0) & (distances < window) & (of_keys[:, None] >= 0)
        hidden, turns = self.input_proj(chunk), rope_turns(positions, self.sizes)
        for layer in self.layers:
            hidden = layer(hidden, past, turns, is_seen[:, None])
        return self.output_proj(self.norm(hidden))

    def slots(self, name: str) -> dict[str, Slot]:
        slots: dict[str, Slot] = {}
        for part in ("input_proj", "norm", "output_proj"):
            slots |= module_slots(f"{name}.{part}.", self.get_submodule(part))
        for index, layer in enumerate(self._layers):
            slots |= layer.slots(f"{name}.layers.{index}")
        return slots
