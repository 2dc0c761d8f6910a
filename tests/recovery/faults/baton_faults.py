"""Families with faults. This folder, on the path, is an installed package that adds them."""

import os
import threading
import time

import numpy as np

from baton.models.bagel.family import Bagel
from baton.models.family import Family
from baton.models.speech import Speaker
from baton.models.synthesiser import Synthesiser

FRAME = 2400


class Fragile(Family):
    """Says a frame for each word. The word "die" ends its process, and "hang" its thread."""

    synthesiser = "baton_faults:FragileSynthesiser"
    speaker = Speaker(("plain",), aliases={}, sample_rate=24000, frame_samples=FRAME)

    @classmethod
    def recognises(cls, checkpoint):
        return checkpoint.config.get("model_type") == "fragile"


class FragileSynthesiser(Synthesiser):
    def __init__(self, checkpoint, threads):
        if checkpoint.config.get("cannot_start"):
            raise RuntimeError("as it was told")

    def speak(self, request):
        for word in request.text.split():
            if word == "die":
                os._exit(1)
            if word == "hang":
                threading.Event().wait()
            time.sleep(0.05)
            yield np.full(FRAME, 0.25, np.float32)


class Mismatched(Bagel):
    """Exports one layer to a painter that takes them all."""

    exported_layers = "transformer.layers.0."

    @classmethod
    def recognises(cls, checkpoint):
        return checkpoint.config.get("is_mismatched", False)
