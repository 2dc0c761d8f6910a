"""Runs a Piper voice, a sentence at a time, on noise from the request's seed."""

import os
import re
from collections.abc import Iterator
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; otherwise ONNX Runtime reports to its makers

import numpy as np
import onnx
import onnxruntime
from piper import PiperConfig, PiperVoice

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.piper.english import spell_out
from baton.models.piper.family import voice_file
from baton.models.speech import SpeechRequest
from baton.models.synthesiser import Synthesiser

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
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._voice = PiperVoice(session, PiperConfig.from_dict(checkpoint.read_json(f"{file.name}.json")))
        self._speakers = {name.lower(): number for name, number in self._voice.config.speaker_id_map.items()}

    def speak(self, request: SpeechRequest) -> Iterator[np.ndarray]:
        """Yields each sentence with the pause after it. A line ends a sentence, and a blank line adds to its pause."""
        random = np.random.default_rng(request.seed % 2**64)
        # Between double brackets, Piper would take the text for phonemes.
        text = request.text.replace("[[", "[ [").replace("\0", " ")
        if self._voice.config.espeak_voice.startswith("en"):
            text = spell_out(text)
        for line in re.split(r"(\n\n)|\n", text):
            if line == "\n\n":
                yield self._silence(PARAGRAPH_PAUSE)
            elif line:
                for phonemes in filter(None, self._voice.phonemize(line)):
                    samples = _levelled(self._sentence(phonemes, str(request.voice), random))
                    yield np.concatenate([samples, self._silence(SENTENCE_PAUSE)])

    def _sentence(self, phonemes: list[str], voice: str, random: np.random.Generator) -> np.ndarray:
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
        return self._voice.session.run(None, inputs)[0].ravel()

    def _silence(self, seconds: float) -> np.ndarray:
        config = self._voice.config
        return np.zeros(round(seconds * config.sample_rate / config.hop_length) * config.hop_length, np.float32)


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
