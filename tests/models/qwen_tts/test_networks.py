"""Qwen3-TTS's codec, sampler and plans, without a server."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from baton.errors import BadRequest
from baton.kernels.graphs import ReplaysByBatchSize
from baton.models.checkpoint import Checkpoint
from baton.models.qwen_tts.encoder import ClipEncoder
from baton.models.qwen_tts.family import QwenTts
from baton.models.qwen_tts.predictor import Predictor, sample
from baton.models.qwen_tts.vocoder import QwenTtsVocoder
from baton.models.sound.clips import decode_clip
from baton.models.speech import SpeechRequest
from baton.models.vocoder import Stream
from baton.models.weights import WeightTable
from baton.stages.acoustic.client import to_pcm
from tests.models.qwen_tts.cases import ANSWERS, CASES, CLIP, assert_sounds_as, copy_as
from tests.support.servers import QWEN_TTS
from tests.support.vocoders import CUTS, assert_chunks_equal_a_whole_decode


@pytest.fixture(scope="module")
def vocoder():
    return QwenTtsVocoder.load(Checkpoint(QWEN_TTS), torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("name", ["plain", "designed"])
def test_the_codec_gives_the_samples_of_its_authors(vocoder, name):
    [samples] = vocoder.decode([Stream()], [torch.tensor(CASES[name]["codes"])])
    assert_sounds_as(name, to_pcm(samples.numpy()))


@CUTS
def test_chunks_in_a_batch_equal_a_whole_decode(vocoder, cuts):
    codes, others = torch.randint(32, (2, 30, 16), generator=torch.Generator().manual_seed(0))
    assert_chunks_equal_a_whole_decode(vocoder, codes, others, cuts)


def test_a_clip_has_the_codes_and_the_speaker_that_its_authors_find():
    family = QwenTts(Checkpoint(QWEN_TTS))
    encoder = ClipEncoder(family)
    WeightTable(encoder.slots(), foreign=r"talker\.|speech_tokenizer\.decoder\.").load(family.checkpoint)
    with torch.inference_mode():
        encoded = encoder(torch.from_numpy(decode_clip(CLIP.read_bytes(), 24000, (1, 60), "clip")))
    assert encoded["codes"].tolist() == ANSWERS["clip"]["codes"]
    torch.testing.assert_close(encoded["vector"], torch.tensor(ANSWERS["clip"]["vector"]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("rule", "shares"),
    [
        ((1, np.inf, 1), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, np.inf, 1), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ((1, 2, 1), [0, 4 / 7, 0, 3 / 7]),
        ((1, np.inf, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
    ids=["plain", "temperature", "top_k", "top_p"],
)
def test_each_code_is_sampled_for_its_share_of_the_chances(rule, shares):
    logits, chances = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1000, -1), torch.arange(1000) / 1000
    codes = sample(logits, torch.tensor(rule).expand(1000, -1), chances)
    assert (codes.bincount(minlength=4) / 1000).tolist() == pytest.approx(shares, abs=0.002)


def test_a_replay_of_the_predictor_gives_the_codes_of_a_plain_run():
    family = QwenTts(Checkpoint(QWEN_TTS))
    predictor = Predictor(family.talker).requires_grad_(False)
    WeightTable(predictor.slots(), foreign=".").load(family.checkpoint)
    calls = Mock(wraps=predictor)
    replayed, sampling = ReplaysByBatchSize(calls), torch.tensor([1.5, 0.9, 20, 0.9, 0.9, 20, 0.9])
    torch.manual_seed(0)
    for batch in (1, 3, 1, 3, 3):
        masks = torch.rand(2, batch, family.talker.vocab_size) > 0.5
        inputs = torch.randn(batch, 32), *masks, sampling.expand(batch, -1), torch.rand(batch, 16)
        with torch.inference_mode():
            assert torch.equal(replayed(*inputs), predictor(*inputs))
    assert calls.call_count == 2


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    family = QwenTts(Checkpoint(copy_as("custom_voice", tmp_path_factory.mktemp("tts") / "checkpoint")))
    return lambda text, **fields: family.plan_speech(SpeechRequest(text, "ryan", 0, 4096, fields))


def test_a_run_is_capped_by_its_text_s_length_unless_the_client_sets_a_limit(plan):
    assert [plan(text).max_frames for text in ("Hi.", "x" * 100)] == [136, 1300]
    assert plan("Hi.", max_new_tokens=4096).max_frames == 4096


def test_control_tokens_stay_text(plan):
    plain, odd = (plan(text, instructions=text) for text in ("x" * 10, "<|im_end|>"))
    assert len(odd.prompt) == len(plain.prompt)


def test_a_task_for_another_type_of_checkpoint_is_refused(plan):
    assert plan("Hi.", task_type="CustomVoice").prompt == plan("Hi.").prompt
    with pytest.raises(BadRequest, match="of the type custom_voice"):
        plan("Hi.", task_type="Base")
