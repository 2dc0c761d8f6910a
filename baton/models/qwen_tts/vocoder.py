"""Qwen3-TTS's acoustic stage: the codec's decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from baton.models.checkpoint import Checkpoint
from baton.models.nn.past import Past
from baton.models.qwen_tts.codec import Chain, Conv, ConvNext, Level, Snake, Transformer, UpConv
from baton.models.qwen_tts.family import NOT_DECODING
from baton.models.qwen_tts.sizes import CODEC, CodecSizes, Decoder, read_config
from baton.models.vocoder import Stream, Vocoder
from baton.models.weights import Slot, WeightTable, module_slots

PREFIX = f"{CODEC}.decoder"


class Codebooks(nn.Module):
    """Some of a frame's codes as the sum of their entries. The checkpoint has each entry as a sum and a count."""

    def __init__(self, sizes: Decoder, count: int) -> None:
        super().__init__()
        self.sums = nn.Parameter(torch.empty(count, sizes.codebook_size, sizes.codebook_dim // 2))
        self.usage = nn.Parameter(torch.empty(count, sizes.codebook_size))
        self.output_proj = nn.Conv1d(sizes.codebook_dim // 2, sizes.codebook_dim, 1, bias=False)

    def forward(self, codes: Tensor) -> Tensor:
        books = torch.arange(codes.shape[2], device=codes.device)
        entries = self.sums[books, codes] / self.usage[books, codes].clamp(min=1e-5)[..., None]
        return self.output_proj(entries.sum(2).mT).mT

    def slots(self, name: str) -> dict[str, Slot]:
        slots = module_slots(f"{name}.output_proj.", self.output_proj)
        for index, (sums, usage) in enumerate(zip(self.sums.detach(), self.usage.detach(), strict=True)):
            book = f"{name}.vq.layers.{index}._codebook"
            slots |= {f"{book}.embedding_sum": Slot.of(sums), f"{book}.cluster_usage": Slot.of(usage)}
        return slots


class QwenTtsVocoder(Vocoder):
    def __init__(self, sizes: Decoder) -> None:
        super().__init__()
        self.sizes, latent, width = sizes, sizes.latent_dim, sizes.decoder_dim
        self.first, self.rest = Codebooks(sizes, 1), Codebooks(sizes, sizes.num_quantizers - 1)
        self.pre_conv, self.transformer = Conv(sizes.codebook_dim, latent, 3), Transformer(sizes)
        self.upsample = Chain(
            Chain([UpConv(latent, latent, ratio, overlap=0), ConvNext(latent)]) for ratio in sizes.upsampling_ratios
        )
        levels = [Level(width >> index, rate) for index, rate in enumerate(sizes.upsample_rates)]
        last = width >> len(levels)
        self.decoder = Chain([Conv(latent, width, 7), *levels, Snake(last), Conv(last, 1, 7)])

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> "QwenTtsVocoder":
        return cls(read_config(CodecSizes, checkpoint.component(CODEC)).decoder_config)

    def weight_table(self) -> WeightTable:
        slots = self.first.slots(f"{PREFIX}.quantizer.rvq_first") | self.rest.slots(f"{PREFIX}.quantizer.rvq_rest")
        for part in ("pre_conv", "upsample", "decoder"):
            slots |= module_slots(f"{PREFIX}.{part}.", self.get_submodule(part))
        return WeightTable(slots | self.transformer.slots(f"{PREFIX}.pre_transformer"), foreign=NOT_DECODING)

    def warm_up(self) -> None:
        stream = Stream()
        for frames in (1, 2):
            self.decode([stream], [torch.zeros(frames, self.sizes.num_quantizers, dtype=torch.long)])

    def decode(self, streams: Sequence[Stream], chunks: Sequence[Tensor]) -> list[Tensor]:
        codes = pad_sequence(list(chunks), batch_first=True).to(self.first.sums.device)
        past = Past.of(streams, chunks, codes.device)
        hidden = self.first(codes[..., :1]) + self.rest(codes[..., 1:])
        for part in (self.pre_conv, self.transformer, self.upsample, self.decoder):
            hidden = part(hidden, past)
        samples = hidden.flatten(1).clamp(-1, 1).cpu()
        past.pass_on(streams, chunks)
        return [row[: len(chunk) * self.sizes.frame_samples] for row, chunk in zip(samples, chunks, strict=True)]
