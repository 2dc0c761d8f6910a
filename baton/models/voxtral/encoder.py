"""The codec's encoder, which turns a clip into the frames of a voice. The published checkpoint has none."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.nn.past import Past
from baton.models.voxtral.codec import CodecHalf, CodecStack, Conv
from baton.models.voxtral.sizes import END, SPECIAL_CODES, Sizes


class ClipEncoder(CodecHalf):
    def __init__(self, sizes: Sizes) -> None:
        codec, width = sizes.codec, sizes.codec.stack.width
        blocks: dict[str, Conv | CodecStack] = {
            "input_proj": Conv((width, codec.patch, codec.patch_kernel), reflects=True)
        }
        for index, level in enumerate(codec.encoder):
            is_last = index == len(codec.encoder) - 1
            out = codec.semantic_width + sizes.codes.acoustic if is_last else width
            blocks[f"encoder_blocks.{2 * index}"] = CodecStack(codec, level.layers, level.window)
            blocks[f"encoder_blocks.{2 * index + 1}"] = Conv((out, width, level.kernel), level.stride)
        super().__init__(codec, sizes.codes, blocks)
        self.patch, self.levels = codec.patch, sizes.codes.levels

    def forward(self, samples: Tensor) -> Tensor:
        """Encodes [samples] as stored codes [frames + 1, 1 + acoustic]. The last frame says that the clip has ended."""
        steps = pad(samples, (0, -len(samples) % self.patch)).view(1, -1, self.patch)
        latent = self.run(steps, Past([None], done=[0], new=[1], device=samples.device))[0]
        semantic, acoustic = latent.tensor_split([self.codebook.shape[1]], 1)
        nearest = torch.cdist(semantic, self.codebook, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
        levels = ((acoustic.nan_to_num().tanh() + 1) / 2 * (self.levels - 1)).round().long()
        frames = pad(torch.cat([nearest[:, None], levels], 1) + SPECIAL_CODES, (0, 0, 0, 1))
        frames[-1, 0] = END
        return frames
