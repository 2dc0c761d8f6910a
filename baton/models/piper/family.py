"""A Piper voice needs no language model, so it has only an acoustic stage."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand
from baton.models.family import Family
from baton.models.speech import OPENAI_VOICES, Speaker

USUAL_HOP = 256


def voice_file(checkpoint: Checkpoint) -> Path:
    """The path of the folder's one voice. It is found by its configuration, which adds `.json` to its name."""
    files = sorted(checkpoint.folder.glob("*.onnx.json"))
    if len(files) > 1:
        raise StartError(f"{checkpoint.folder} has {len(files)} Piper voices; give each a folder of its own")
    return files[0].with_suffix("")


class Piper(Family):
    title = "Piper"
    synthesiser = "baton.models.piper.synthesiser:PiperSynthesiser"
    chats = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if not all(map(find_spec, ("piper", "onnx", "inflect"))):
            raise StartError("A Piper voice needs the piper-tts package, which is under the GPL: install baton[piper]")
        self._file = voice_file(checkpoint)
        config = checkpoint.read_json(f"{self._file.name}.json")
        kind = config.get("phoneme_type", "espeak")
        if kind not in ("espeak", "text"):
            raise StartError(f"A Piper voice with the phoneme_type {kind} would download more, and is not supported")
        if not self._file.is_file() or "sample_rate" not in config.get("audio", {}):
            raise StartError(f"The Piper voice {self._file.name} is missing, or its configuration has no sample rate")
        numbers = config.get("speaker_id_map") or {config.get("dataset", "default"): 0}
        voices = tuple(name.lower() for name in numbers)
        default = config.get("default_speaker_id", 0)
        first = next((index for index, number in enumerate(numbers.values()) if number == default), 0)
        aliases = {
            alias: voices[index % len(voices)]
            for index, alias in enumerate(OPENAI_VOICES, first)
            if alias not in voices
        }
        locale = config.get("language", {}).get("code") or config.get("espeak", {}).get("voice", "")
        languages = dict.fromkeys(voices, re.split("[-_]", locale)[0]) if locale else {}
        self.speaker = Speaker(
            voices,
            aliases,
            config["audio"]["sample_rate"],
            config.get("hop_length", USUAL_HOP),
            languages=languages,
            reads_other_scripts=False,
            reads_markdown=False,
            default_voice=voices[first],
        )

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return not checkpoint.has("config.json") and any(checkpoint.folder.glob("*.onnx.json"))

    @classmethod
    def extra_files(cls, checkpoint: Checkpoint) -> Sequence[str]:
        return [voice_file(checkpoint).name]

    def demand(self, stage: str) -> Demand:
        return Demand(other_bytes=self._file.stat().st_size)
