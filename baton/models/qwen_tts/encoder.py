"""Encodes a clip to clone, with two networks that transformers has: Mimi for its codes, and ECAPA for its speaker."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import MimiConfig, MimiModel
from transformers.audio_utils import mel_filter_bank
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from baton.models.qwen_tts.family import CODES, VECTOR, QwenTts
from baton.models.qwen_tts.sizes import CODEC
from baton.models.weights import Slot, module_slots

WINDOW, HOP = 1024, 256  # samples, of the spectrogram
NO_WINDOW = 8000  # steps of Mimi's transformer, which are 320 s


class ClipEncoder(nn.Module):
    def __init__(self, family: QwenTts) -> None:
        super().__init__()
        self._groups, sizes, rate = (
            family.talker.num_code_groups,
            family.sizes.speaker_encoder_config,
            family.codec.output_sample_rate,
        )
        self._filters = mel_filter_bank(WINDOW // 2 + 1, sizes.mel_dim, 0, rate / 2, rate, "slaney", "slaney").T
        self.speaker = ECAPA_TimeDelayNet(sizes)
        # The authors' package attends to all of a clip, since the Mimi that it runs ignores its window.
        self.mimi = MimiModel(MimiConfig(**family.codec.encoder_config | {"sliding_window": NO_WINDOW})).eval()
        self.mimi.decoder = None
        self.float()

    def forward(self, samples: Tensor) -> dict[str, Tensor]:
        codes = self.mimi.encode(samples[None, None], num_quantizers=self._groups, return_dict=False)[0]
        padded = pad(samples[None], ((WINDOW - HOP) // 2,) * 2, "reflect")[0]
        window = torch.hann_window(WINDOW, dtype=samples.dtype, device=samples.device)
        spectrum = torch.stft(padded, WINDOW, HOP, window=window, center=False, return_complex=True)
        bands = samples.new_tensor(self._filters) @ (spectrum.abs().square() + 1e-9).sqrt()
        return {CODES: codes[0].T, VECTOR: self.speaker(bands.clamp(min=1e-5).log().T[None])[0]}

    def slots(self) -> dict[str, Slot]:
        slots = module_slots("speaker_encoder.", self.speaker)
        for name, tensor in self.mimi.state_dict().items():
            as_published = name.removeprefix("encoder.").replace("encoder_seanet.", "encoder.")
            slots[f"{CODEC}.encoder.{as_published}"] = Slot.of(tensor)
        return slots
