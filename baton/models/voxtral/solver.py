"""From the backbone's hidden state to a frame: the semantic code by argmax, the acoustic codes by flow matching."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from baton.models.nn.layers import RmsNorm, sinusoids
from baton.models.nn.linear import Linear
from baton.models.voxtral.layer import Layer
from baton.models.voxtral.sizes import EMPTY, END, SPECIAL_CODES, Sizes
from baton.models.weights import Slot, module_slots

PREFIX = "acoustic_transformer"


class SolverLayer(Layer):
    def forward(self, tokens: Tensor, kept: int) -> Tensor:
        """Runs three tokens that all see each other, with no positions, and returns only the first `kept`."""
        queries, keys, values = map(self.heads, self.project(tokens))
        attended = scaled_dot_product_attention(queries[:, :, :kept], keys, values, enable_gqa=True)
        tokens = tokens[:, :kept] + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class Solver(nn.Module):
    """Makes a frame of codes from each of the backbone's hidden states.

    Its shapes follow from the batch size alone and it never waits for the device, so it can be one CUDA graph.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.codes = sizes.codes
        self.steps = sizes.solver_steps
        width = sizes.solver.width
        self.semantic_codebook_output = Linear(sizes.backbone.width, sizes.codes.head_rows, bias=False)
        self.llm_projection = Linear(sizes.backbone.width, width, bias=False)
        self.time_projection = nn.Linear(width, width, bias=False)
        self.input_projection = nn.Linear(sizes.codes.acoustic, width, bias=False)
        self.layers = nn.ModuleList(SolverLayer(sizes.solver) for _ in range(sizes.solver.layers))
        self.norm = RmsNorm(width, sizes.solver.eps)
        self.acoustic_codebook_output = nn.Linear(width, sizes.codes.acoustic, bias=False)
        self.time_tokens: Tensor
        self.register_buffer("time_tokens", torch.empty(self.steps, width))

    @torch.no_grad()
    def prepare(self) -> None:
        """Embeds the steps' times, which are the same for every frame. Call it once the weights are loaded."""
        times = torch.arange(self.steps, dtype=torch.float32, device=self.time_tokens.device) / self.steps
        waves = sinusoids(times, self.time_tokens.shape[1] // 2).to(self.time_tokens)
        self.time_tokens.copy_(self.time_projection(waves))

    def forward(self, hidden: Tensor, noise: Tensor, cfg_alpha: Tensor) -> Tensor:
        """Returns stored codes [batch, 1 + acoustic].

        `hidden` is [batch, width]. `noise` is [batch, acoustic] and `cfg_alpha` is [batch, 1], both float32.

        A frame whose numbers were not finite has the semantic code EMPTY, which is never chosen otherwise.
        """
        logits = self.semantic_codebook_output(hidden)[:, END : self.codes.semantic + SPECIAL_CODES]
        condition = self.llm_projection(hidden)
        conditions = torch.cat([condition, torch.zeros_like(condition)])  # the projection has no bias
        values = noise
        for time in self.time_tokens:
            guided, unguided = self._velocities(values, time, conditions).float().chunk(2)
            values = values + (cfg_alpha * guided + (1 - cfg_alpha) * unguided) / self.steps
        is_finite = (values.sum(1) + logits.float().sum(1)).isfinite()
        semantic = torch.where(is_finite, logits.argmax(1) + END, EMPTY)
        acoustic = ((values.nan_to_num().clamp(-1, 1) + 1) / 2 * (self.codes.levels - 1)).round().long()
        return torch.cat([semantic[:, None], acoustic + SPECIAL_CODES], 1)

    def _velocities(self, values: Tensor, time: Tensor, conditions: Tensor) -> Tensor:
        """The velocities with the condition and then without it: [2 x batch, acoustic]."""
        state = self.input_projection(values.to(time.dtype)).repeat(2, 1)
        tokens = torch.stack([state, time.expand_as(state), conditions], 1)
        for count, layer in enumerate(self.layers, 1):
            tokens = layer(tokens, kept=3 if count < len(self.layers) else 1)  # only the first token is read
        return self.acoustic_codebook_output(self.norm(tokens[:, 0]))

    def slots(self) -> dict[str, Slot]:
        slots: dict[str, Slot] = {}
        for name, child in self.named_children():
            if child is not self.layers:
                slots |= module_slots(f"{PREFIX}.{name}.", child)
        for index, layer in enumerate(layer for layer in self.layers if isinstance(layer, Layer)):
            slots |= layer.slots(f"{PREFIX}.layers.{index}")
        return slots
