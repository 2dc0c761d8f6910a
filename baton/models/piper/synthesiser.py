"""Runs a Piper voice, a sentence at a time, on noise from the request's seed."""

import os
from collections.abc import Iterator
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; otherwise ONNX Runtime reports to its makers

import numpy as np
import onnx
import onnxruntime
from piper import PiperConfig, PiperVoice

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.piper.family import voice_file
from baton.models.speech import SpeechRequest
from baton.models.synthesiser import Synthesiser

NOISE_CHANNELS = 256
NOISE_FRAMES_PER_ID = 24  # speech takes about 3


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
        config = self._voice.config
        random = np.random.default_rng(request.seed % 2**64)
        # Between double brackets, Piper would take the text for phonemes.
        text = request.text.replace("[[", "[ [").replace("\0", " ")
        for phonemes in filter(None, self._voice.phonemize(text)):
            ids = self._voice.phonemes_to_ids(phonemes)
            frames = NOISE_FRAMES_PER_ID * (len(ids) + 16)
            inputs = {
                "input": np.array([ids]),
                "input_lengths": np.array([len(ids)]),
                "scales": np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32),
                "noise": random.standard_normal((1, NOISE_CHANNELS, frames), np.float32),
            }
            if config.num_speakers > 1:
                inputs["sid"] = np.array([self._speakers.get(str(request.voice), 0)])
            samples = self._voice.session.run(None, inputs)[0].ravel()
            yield samples / max(np.abs(samples).max(), 0.1)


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
