"""vLLM's own Qwen2.5-VL vision tower, with the patches and positions of an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionTransformer

from baton.models.ar.slots import linear_slots, mlp_slots
from baton.models.prompt import shape_in_digest
from baton.models.qwen.pictures import Preprocessor
from baton.models.weights import Slot, module_slots


class Vision(nn.Module):
    def __init__(self, config: dict[str, Any], preprocessor: Preprocessor, quantisation: Any) -> None:
        super().__init__()
        self.preprocessor = preprocessor
        sizes = {key: value for key, value in config.items() if key != "model_type"}
        self.tower = Qwen2_5_VisionTransformer(
            Qwen2_5_VLVisionConfig(**sizes), quant_config=quantisation, prefix="vision.tower"
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Encodes 8-bit [height, width, 3] as [tokens, width].

        The tower reads the patches of one token as a group, and each patch as several frames, which are equal in an
        image.
        """
        config = self.preprocessor
        height, width, _ = pixels.shape
        mean, deviation = torch.tensor([config.mean, config.deviation], dtype=torch.float32, device=pixels.device)
        side = (config.merge, config.patch)  # of one token: its patches, and their pixels
        groups = ((pixels.float() / 255 - mean) / deviation).view(height // config.stride, *side, -1, *side, 3)
        patches = groups.permute(0, 3, 1, 4, 6, 2, 5).flatten(0, 3)  # [patches, 3, patch, patch]
        frames = patches[:, :, None].expand(-1, -1, config.frames, -1, -1)
        return self.tower(frames.flatten(1), [[1, height // config.patch, width // config.patch]])

    def positions(self, tokens: int, features: Sequence[Any]) -> tuple[Tensor, int]:
        """Returns each token's [time, row, column], and how far later tokens' positions are from their indices."""
        positions = np.tile(np.arange(tokens), (3, 1))
        lag = 0
        for feature in features:
            rows, columns = (side // self.preprocessor.stride for side in shape_in_digest(feature.mm_hash)[:2])
            start = feature.mm_position.offset
            stop = start + rows * columns
            positions[:, start:stop] = start - lag + np.indices((1, rows, columns)).reshape(3, -1)
            saved = rows * columns - max(rows, columns)  # an image takes only as many positions as its longer side
            positions[:, stop:] -= saved
            lag += saved
        return torch.from_numpy(positions), -lag

    def slots(self, prefix: str) -> dict[str, Slot]:
        merger = self.tower.merger
        slots = {
            **module_slots(f"{prefix}.patch_embed.", self.tower.patch_embed),
            **module_slots(f"{prefix}.merger.ln_q.", merger.ln_q),
            **linear_slots(f"{prefix}.merger.mlp.0", merger.mlp[0]),
            **linear_slots(f"{prefix}.merger.mlp.2", merger.mlp[2]),
        }
        for index, block in enumerate(self.tower.blocks):
            name = f"{prefix}.blocks.{index}"
            slots |= {
                **module_slots(f"{name}.norm1.", block.norm1),
                **module_slots(f"{name}.norm2.", block.norm2),
                **linear_slots(f"{name}.attn.qkv", block.attn.qkv),
                **linear_slots(f"{name}.attn.proj", block.attn.proj),
                **mlp_slots(name, block.mlp),
            }
        return slots
