"""Runs a Piper voice, a sentence at a time, on noise from the request's seed."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; otherwise ONNX Runtime reports to its makers

import numpy as np
import onnx
import onnxruntime
from piper import PiperConfig, PiperVoice
from piper.const import BOS, PAD
from piper.patch_voice_with_alignment import add_alignment_output

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.piper.english import spell_out
from baton.models.piper.family import voice_file
from baton.models.piper.words import is_sounded, place_words
from baton.models.speech import Caption, SpeechRequest
from baton.models.synthesiser import Synthesiser

WORD = re.compile(r"\S+")
NOISE_CHANNELS = 256
NOISE_FRAMES_PER_ID = 24  # speech takes about 3
SENTENCE_PAUSE, PARAGRAPH_PAUSE = 0.45, 0.5  # seconds; the model itself gives a comma about 0.4, and a full stop 0.1
LOUDNESS, HIGHEST_PEAK, MOST_GAIN = 0.08, 0.65, 6  # a lossy format's peaks may be half as high again


class PiperSynthesiser(Synthesiser):
    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        super().__init__(checkpoint, threads)
        file = voice_file(checkpoint)
        model = onnx.load(file)
        _take_noise_as_input(model.graph)
        if len(model.graph.output) == 1:  # or else it gives the durations already
            add_alignment_output(model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._voice = PiperVoice(session, PiperConfig.from_dict(checkpoint.read_json(f"{file.name}.json")))
        self._speakers = {name.lower(): number for name, number in self._voice.config.speaker_id_map.items()}

    def speak(self, request: SpeechRequest) -> Iterator[np.ndarray]:
        return (samples for samples, _ in self.speak_with_captions(request))

    def speak_with_captions(self, request: SpeechRequest) -> Iterator[tuple[np.ndarray, list[Caption]]]:
        """Yields each sentence with the pause after it. A line ends a sentence, and a blank line adds to its pause."""
        random = np.random.default_rng(request.seed % 2**64)
        for line in re.finditer(r"\n\n|[^\n]+", request.text):
            if line[0] == "\n\n":
                yield self._silence(PARAGRAPH_PAUSE), []
                continue
            sentences = self._phonemes(line[0])
            words = list(WORD.finditer(request.text, *line.span()))
            alone = [_in_a_row(self._phonemes(word[0])) for word in words]
            places = np.array(place_words(alone, _in_a_row(sentences)))
            for phonemes in sentences:
                samples, durations = self._sentence(phonemes, str(request.voice), random)
                times = self._times(phonemes, durations)
                within = pairwise(places.clip(0, len(times)).tolist())
                captions = [
                    Caption(*word.span(), times[first][0], times[end - 1][1])
                    for word, (first, end) in zip(words, within, strict=True)
                    if first < end
                ]
                places -= len(times)
                yield np.concatenate([_levelled(samples), self._silence(SENTENCE_PAUSE)]), captions

    def _phonemes(self, text: str) -> list[list[str]]:
        """The phonemes of each sentence of a text."""
        text = text.replace("[[", "[ [").replace("\0", " ")  # between double brackets, it would be taken for phonemes
        is_english = self._voice.config.espeak_voice.startswith("en")
        return list(filter(None, self._voice.phonemize(spell_out(text) if is_english else text)))

    def _times(self, phonemes: list[str], durations: np.ndarray) -> list[tuple[int, int]]:
        """The first sample and the end of each sounded phoneme, from the frames of each of the sentence's ids."""
        ids = self._voice.config.phoneme_id_map
        counts = [len(ids[one]) + len(ids[PAD]) if one in ids else 0 for one in (BOS, *phonemes)]
        ends = self._voice.config.hop_length * np.cumsum([0, *durations.astype(int)])[np.cumsum(counts)]
        return [span for span, phoneme in zip(pairwise(ends.tolist()), phonemes, strict=True) if is_sounded(phoneme)]

    def _sentence(self, phonemes: list[str], voice: str, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A sentence's samples, and the frames that each of its ids takes."""
        config, ids = self._voice.config, self._voice.phonemes_to_ids(phonemes)
        frames = NOISE_FRAMES_PER_ID * (len(ids) + 16)
        inputs = {
            "input": np.array([ids]),
            "input_lengths": np.array([len(ids)]),
            "scales": np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32),
            "noise": random.standard_normal((1, NOISE_CHANNELS, frames), np.float32),
        }
        if config.num_speakers > 1:
            inputs["sid"] = np.array([self._speakers.get(voice, config.default_speaker_id)])
        samples, *_, durations = self._voice.session.run(None, inputs)
        return samples.ravel(), durations.ravel()

    def _silence(self, seconds: float) -> np.ndarray:
        config = self._voice.config
        return np.zeros(round(seconds * config.sample_rate / config.hop_length) * config.hop_length, np.float32)


def _in_a_row(sentences: list[list[str]]) -> list[str]:
    return [phoneme for phonemes in sentences for phoneme in (*phonemes, " ")]


def _levelled(samples: np.ndarray) -> np.ndarray:
    """Scales a sentence to the common loudness, as far as its peak allows. What is all but silent stays so."""
    peak, loudness = np.abs(samples).max(), np.sqrt(np.mean(samples**2))
    return samples / max(loudness / LOUDNESS, peak / HIGHEST_PEAK, 1 / MOST_GAIN)


def _take_noise_as_input(graph: Any) -> None:
    """Rewrites the graph so that each random node reads a slice of a new input, `noise`.

    That lets a request have its own seed: ONNX Runtime seeds a session, not a call.
    """
    nodes = []
    count = 0  # of random nodes so far
    for node in graph.node:
        if node.op_type != "RandomNormalLike":
            nodes.append(node)
            continue
        # The first is for the durations, and has two channels; the second begins after those.
        start, shape, end = (f"noise_{count}_{part}" for part in ("start", "shape", "end"))
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([0, 2 * count, 0]), start))
        nodes += [
            onnx.helper.make_node("Shape", node.input, [shape]),
            onnx.helper.make_node("Add", [start, shape], [end]),
            onnx.helper.make_node("Slice", ["noise", start, end], node.output),
        ]
        count += 1
    if count != 2:
        raise StartError(f"This is not a Piper voice of the known kind: it has {count} sources of noise, not 2")
    graph.input.append(onnx.helper.make_tensor_value_info("noise", onnx.TensorProto.FLOAT, [1, None, None]))
    del graph.node[:]
    graph.node.extend(nodes)
