"""Tells speech from other sound, with the model of the silero-vad package. It blocks: call it in a thread."""

import os
from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np

FRAME_SAMPLES, CONTEXT_SAMPLES = 512, 64  # at 16 kHz; the model sees each frame with the end of the one before
MODEL_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"


@cache
def _model() -> Any:
    """Opens the package's file directly, since its code imports torch."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; otherwise ONNX Runtime reports to its makers
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    file = distribution("silero-vad").locate_file(MODEL_FILE)
    return onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])


class VoiceDetector:
    """Follows one stream of float32 samples at 16 kHz."""

    def __init__(self) -> None:
        self._state = {name: np.zeros((1, 1, 128), np.float32) for name in ("h", "c")}
        self._rest = np.zeros(CONTEXT_SAMPLES, np.float32)

    def hear(self, samples: np.ndarray) -> np.ndarray:
        """The probability of speech in each frame that these samples complete."""
        samples = np.concatenate([self._rest, samples])
        count = (len(samples) - CONTEXT_SAMPLES) // FRAME_SAMPLES
        self._rest = samples[count * FRAME_SAMPLES :].copy()
        if not count:
            return np.empty(0, np.float32)
        frames = np.lib.stride_tricks.sliding_window_view(samples, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        inputs = {"input": frames.copy(), **self._state}
        probabilities, self._state["h"], self._state["c"] = _model().run(["speech_probs", "hn", "cn"], inputs)
        return probabilities.ravel()
