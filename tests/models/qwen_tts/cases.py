"""What the `qwen-tts` package makes of the miniature. Its three types of checkpoint differ in one key alone."""

import json
import shutil

from tests.support.cases import assert_same_sound, read_wav
from tests.support.servers import QWEN_TTS

FOLDER = QWEN_TTS.parent / "cases"
ANSWERS = json.loads((FOLDER / "cases.json").read_text())
CASES = {case["name"]: case for case in ANSWERS["cases"]}
CLIP = FOLDER / "clip.wav"
GREEDY = {"do_sample": False, "subtalker_dosample": False}


def copy_as(kind, folder):
    shutil.copytree(QWEN_TTS, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tts_model_type": kind}))
    return folder


def assert_sounds_as(name, pcm):
    assert_same_sound(pcm, read_wav((FOLDER / f"{name}.wav").read_bytes()))
