"""Voxtral's acoustic stage: the codec's decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from baton.models.checkpoint import Checkpoint
from baton.models.nn.past import Past
from baton.models.vocoder import Stream, Vocoder
from baton.models.voxtral.codec import CodecHalf, CodecStack, Conv, UpConv
from baton.models.voxtral.family import AR_ONLY
from baton.models.voxtral.sizes import SPECIAL_CODES, Sizes
from baton.models.weights import WeightTable


class VoxtralVocoder(Vocoder):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        codec, width = sizes.codec, sizes.codec.stack.width
        blocks: dict[str, Conv | CodecStack] = {}
        for index, level in enumerate(codec.decoder):
            if index == 0:
                conv = Conv((width, codec.semantic_width + sizes.codes.acoustic, level.kernel))
            else:
                conv = UpConv((width, width, level.kernel), level.stride)
            blocks[f"decoder_blocks.{2 * index}"] = conv
            blocks[f"decoder_blocks.{2 * index + 1}"] = CodecStack(codec, level.layers, level.window)
        blocks["output_proj"] = Conv((codec.patch, width, codec.patch_kernel), reflects=True)
        self.decoder = CodecHalf(codec, sizes.codes, blocks)

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> "VoxtralVocoder":
        return cls(Sizes.read(checkpoint.read_json("params.json")))

    def weight_table(self) -> WeightTable:
        return WeightTable(self.decoder.slots(), foreign=AR_ONLY)

    def prepare(self) -> None:
        self.decoder.prepare()

    def warm_up(self) -> None:
        stream = Stream()
        for frames in (1, 2):
            self.decode([stream], [torch.full((frames, 1 + self.sizes.codes.acoustic), SPECIAL_CODES)])

    def decode(self, streams: Sequence[Stream], chunks: Sequence[Tensor]) -> list[Tensor]:
        counts = [len(chunk) for chunk in chunks]
        codebook = self.decoder.codebook
        codes = pad_sequence([chunk - SPECIAL_CODES for chunk in chunks], batch_first=True).to(codebook.device)
        acoustic = codes[..., 1:].to(codebook.dtype) * 2 / (self.sizes.codes.levels - 1) - 1
        past = Past.of(streams, chunks, codes.device)
        samples = self.decoder.run(torch.cat([codebook[codes[..., 0]], acoustic], -1), past).flatten(1).cpu()
        past.pass_on(streams, chunks)
        return [row[: count * self.sizes.codec.frame_samples] for row, count in zip(samples, counts, strict=True)]
