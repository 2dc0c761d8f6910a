"""Voxtral TTS gives its authors' sound, however the work is cut up."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import torch

from baton.models.checkpoint import Checkpoint
from baton.models.voxtral.vocoder import VoxtralVocoder
from tests.support.audio import ffmpeg
from tests.support.cases import cases_of, check_together, data_url, events_of
from tests.support.fuzz import assert_no_fault, mutated_clips
from tests.support.servers import VOXTRAL, running, write_config
from tests.support.vocoders import CUTS, assert_chunks_equal_a_whole_decode

ALL_CASES = {str(case): case for case in cases_of("voxtral_tts")}
CASES = [case for case in ALL_CASES.values() if "needs" not in case.content]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_case_alone(server, case, stream):
    case.check(server.client, "voxtral", stream)


def test_all_cases_together_and_beside_drawing(server):
    with server.counting("voxtral") as done, ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(check_together, cases_of("bagel"), server.client, "bagel")
        check_together(CASES * 2, server.client, "voxtral")
        drawing.result()
    assert done["passes"] < done["chunks"]


def test_a_voice_is_cached_and_not_taken_for_another_of_its_length(server):
    french = ALL_CASES["french"]
    body = french.content["body"] | {"voice": "fr_male", "max_new_tokens": 1}
    server.http.post("/v1/audio/speech", json=body).raise_for_status()
    french.check(server.client, "voxtral")
    with server.counting("voxtral") as done:
        server.http.post("/v1/audio/speech", json=body | {"input": "Autre chose."}).raise_for_status()
    assert done["cached_tokens"] == 16  # the whole blocks of the voice's 28 tokens


@CUTS
def test_chunks_in_a_batch_equal_a_whole_decode(cuts):
    vocoder = VoxtralVocoder.load(Checkpoint(VOXTRAL), torch.device("cpu"), torch.float32)
    codes, others = torch.randint(2, 23, (2, 30, 37), generator=torch.Generator().manual_seed(0))
    assert_chunks_equal_a_whole_decode(vocoder, codes, others, cuts)


@pytest.mark.slow
class TestWithAnEncoderAndLittleRoom:
    """A prefill budget of 24 tokens, and a cache of 14 blocks."""

    @pytest.fixture(scope="class")
    @classmethod
    def tight(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("tight")
        source = shutil.copytree(VOXTRAL, folder / "checkpoint")
        shutil.copy(VOXTRAL.parent / "cloning" / "consolidated-encoder.safetensors", source)
        engine = {"max_num_batched_tokens": 24, "max_num_seqs": 8, "num_gpu_blocks_override": 15, "max_model_len": 208}
        voices = {"mine": str(VOXTRAL.parent / "cases" / "in_voice.wav")}
        config = write_config(
            folder, name="voxtral", source=str(source), voices=voices, stages={"ar": {"engine": engine}}
        )
        with running("--config", config, api_key="sesame") as server:
            yield server

    @pytest.mark.parametrize("case", ALL_CASES.values(), ids=str)
    def test_a_prompt_that_is_split_gives_the_same(self, tight, case):
        case.check(tight.client, "voxtral")
        case.check(tight.client, "voxtral", stream=True)

    def test_preempted_requests_give_the_same(self, tight):
        with tight.counting("voxtral") as done:
            check_together([*ALL_CASES.values()] * 2, tight.client, "voxtral")
        assert done["preemptions"] > 0

    def test_the_voices_are_listed_without_a_key(self, tight):
        assert httpx.get(f"{tight.url}/v1/audio/voices").status_code == 200
        assert httpx.post(f"{tight.url}/v1/audio/speech").status_code == 401

    def clone(self, server, clip, **fields):
        body = ALL_CASES["clone"].content["body"] | {"ref_audio": data_url(clip, "audio/x"), "response_format": "pcm"}
        return server.http.post("/v1/audio/speech", json=body | fields)

    def test_a_clip_means_the_same_in_stereo_and_beside_one_of_openais_voices(self, tight):
        clip = (VOXTRAL.parent / "cases" / "in_voice.wav").read_bytes()
        stereo = ffmpeg(clip, "-af", "pan=stereo|c0=c0|c1=c0", "-f", "flac")
        cloned = self.clone(tight, clip).content
        assert self.clone(tight, stereo, voice="alloy").content == cloned
        assert self.clone(tight, clip, voice="it_male").content != cloned

    def test_a_user_s_own_voice_is_listed_and_sounds_as_its_clip_does(self, tight):
        assert {"id": "mine", "name": "mine"} in tight.http.get("/v1/audio/voices").json()["voices"]
        ALL_CASES["clone"].check_sound(self.clone(tight, b"", ref_audio=None, voice="mine").content)

    @pytest.mark.parametrize("options", ["-ar 44100 -ac 2 -f mp3", "-ar 8000 -f wav", "-f webm", "-ac 6 -f adts"])
    def test_a_clip_may_have_any_format_rate_and_channels(self, tight, options):
        clip = ffmpeg((VOXTRAL.parent / "cases" / "in_voice.wav").read_bytes(), *options.split())
        *_, done = events_of(self.clone(tight, clip, stream_format="sse", max_new_tokens=1).text)
        assert 36 <= done["usage"]["input_tokens"] <= 37  # a lossy format pads the clip

    def test_a_bad_clip_is_a_400_that_says_why(self, tight):
        clip = (VOXTRAL.parent / "cases" / "in_voice.wav").read_bytes()
        long = ffmpeg(clip, "-af", "apad=whole_dur=31", "-f", "flac")
        for content, reason in [(b"text", "not audio"), (clip[:9000], "from 1 to 30"), (long, "from 1 to 30")]:
            response = self.clone(tight, content)
            assert (response.status_code, response.json()["error"]["param"]) == (400, "ref_audio")
            assert reason in response.text

    def test_no_mutated_clip_is_a_fault(self, tight):
        before = tight.processes("voxtral", None)
        bodies = [{"input": "Hi.", "ref_audio": url, "max_new_tokens": 1, "seed": 0} for url in mutated_clips()]
        assert assert_no_fault(tight, "/v1/audio/speech", bodies) == {200, 400}
        assert tight.processes("voxtral", None) == before

    def test_reaching_a_limit_that_is_not_the_clients_is_a_visible_error(self, tight):
        options = {
            "model": "voxtral",
            "voice": "ar_male",
            "input": "7" * 183,
            "extra_body": {"seed": 1},
        }  # 3 frames fit
        with pytest.raises(openai.InternalServerError, match="incomplete"):
            tight.client.audio.speech.create(**options, response_format="wav")
        body = {"voice": "ar_male", "input": options["input"], "seed": 1, "response_format": "pcm"}
        with pytest.raises(httpx.RemoteProtocolError):
            tight.http.post("/v1/audio/speech", json=body)
        *deltas, last = events_of(tight.http.post("/v1/audio/speech", json=body | {"stream": True}).text)
        assert deltas
        assert (last["type"], last["error"]["code"]) == ("speech.audio.error", "speech_too_long")
        assert (
            np.frombuffer(tight.http.post("/v1/audio/speech", json=body | {"max_new_tokens": 3}).content, "<i2").size
            == 3 * 1920
        )

    def test_a_prompt_that_does_not_fit_is_a_400(self, tight):
        with pytest.raises(openai.BadRequestError, match="limit is 208"):
            tight.client.audio.speech.create(model="voxtral", voice="ar_male", input="7" * 300)
