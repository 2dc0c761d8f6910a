"""How a Piper voice reads: its numbers, its pauses and its level."""

import json
import textwrap

import numpy as np
import pytest

from baton.models.checkpoint import Checkpoint
from baton.models.piper.english import spell_out
from baton.models.piper.family import Piper, voice_file
from baton.models.piper.synthesiser import PiperSynthesiser
from baton.models.registry import locate_model
from baton.models.speech import SpeechRequest
from baton.server.pipelines.markdown import without_markdown
from baton.stages.acoustic.client import to_pcm
from tests.support.audio import encoded, ffmpeg
from tests.support.servers import PIPER

RATE = 22050


@pytest.fixture(scope="module")
def voice():
    return PiperSynthesiser(locate_model(PIPER).download(), 1)


def sentences(voice, text):
    return list(voice.speak(SpeechRequest(without_markdown(text), "ljspeech", 1, 4096, {})))


def pauses(voice, text):
    """The seconds of each silence between two sounds that is longer than a stop's."""
    loud = np.flatnonzero(np.abs(np.concatenate(sentences(voice, text))) > 0.02)
    return [gap for gap in np.diff(loud) / RATE if gap > 0.3]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("$12.50", "twelve dollars and fifty cents"),
        ("$1, $0.05 or $1,200.", "one dollar, five cents or one thousand two hundred dollars."),
        ("£2.01 and €1.5 million", "two pounds and one penny and one point five million euros"),
        ("$1999", "one thousand nine hundred ninety-nine dollars"),
        ("in 1887, 1905 and 1900.", "in eighteen eighty-seven, nineteen oh five and nineteen hundred."),
        ("2005 to 2026; the 1880s", "two thousand five to twenty twenty-six; the eighteen eighties"),
        ("18870, 1887.5, 0.1887, 1,887, A1887, 3000", "18870, 1887.5, 0.1887, 1,887, A1887, 3000"),
    ],
)
def test_money_and_years_are_spelt_as_they_are_said(written, said):
    assert spell_out(written) == said


def test_the_voice_reads_what_is_spelt_and_no_marks(voice):
    written, said = (np.concatenate(sentences(voice, one)) for one in ("It is **$5**.", "It is five dollars."))
    assert np.array_equal(written, said)


def test_a_reader_pauses_after_sentences_lines_and_longer_after_paragraphs(voice):
    [sentence], [paragraph] = (pauses(voice, f"The door is open.{gap}Rain is on the way.") for gap in (" ", "\n\n"))
    [heading] = pauses(voice, "# The door\nRain is on the way.")
    assert 0.45 < sentence < 0.9 < min(paragraph, heading)
    assert len(pauses(voice, "We need\nmilk\nlemons")) == 2


def test_wrapped_prose_is_read_as_one_line(voice):
    prose = "The ferry left the harbour long before the rain had stopped and we stood on its deck to watch."
    assert np.array_equal(*(np.concatenate(sentences(voice, one)) for one in (prose, textwrap.fill(prose, 50))))


def test_the_level_is_even_and_an_mp3_does_not_clip(voice):
    parts = sentences(voice, "Stop! She sells sea shells. The weather is lovely today, and the morning is long. Oh.")
    levels = [20 * np.log10(np.sqrt(np.mean(np.trim_zeros(part) ** 2))) for part in parts]
    assert max(levels) - min(levels) < 3
    mp3 = encoded(np.frombuffer(to_pcm(np.concatenate(parts)), np.int16), "mp3", 44100)
    assert 0.3 < np.abs(np.frombuffer(ffmpeg(mp3, "-f", "f32le"), np.float32)).max() < 1


def test_a_voices_default_speaker_and_hop_are_read(voice, tmp_path):
    file = voice_file(voice.checkpoint)
    own = {"speaker_id_map": {"A": 0, "B": 1, "C": 2}, "default_speaker_id": 1, "hop_length": 128}
    (tmp_path / file.name).symlink_to(file)
    (tmp_path / f"{file.name}.json").write_text(json.dumps(voice.checkpoint.read_json(f"{file.name}.json") | own))
    speaker = Piper(Checkpoint(tmp_path)).speaker
    assert (speaker.default_voice, speaker.aliases["alloy"], speaker.frame_samples) == ("b", "b", 128)
