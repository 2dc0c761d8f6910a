"""A spoken turn over the realtime socket, against its three parts, each alone."""

import base64
import json
import statistics
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import httpx
from websockets.sync.client import connect

from baton.bench.rows import ROUNDS, Row, seconds, summarise
from baton.bench.server import client_of
from baton.errors import StartError
from baton.launch.process import ServerProcess
from baton.server.pipelines.sentences import SentenceCutter

QUESTIONS = (
    "Tell me about the capital of France.",
    "Why is the sky blue in the daytime?",
    "How do people make bread at home?",
    "Describe the weather in the mountains in winter.",
    "Where does the rain come from?",
)
GREEDY = {"temperature": 0, "seed": 1}
MOST_TOKENS = 64


def measure_turn(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    with ServerProcess() as server, client_of(server.url) as client:
        rounds = []
        for _ in range(ROUNDS + 1):
            pairs = [_both_ways(client, server.url, question) for question in QUESTIONS]
            ours, parts = (1000 * statistics.mean(times) for times in zip(*pairs, strict=True))
            rounds.append((ours, parts))
        yield summarise(names[0], "ms", rounds[1:])  # the first was to warm up


def _both_ways(client: httpx.Client, url: str, question: str) -> tuple[float, float]:
    """The seconds to an answer's first sound over the socket, and the sum of its parts."""

    def post(route: str, **options: Any) -> httpx.Response:
        return client.post(route, **options).raise_for_status()

    pcm, wav = (
        post("/v1/audio/speech", json={"input": question, "response_format": format, "seed": 1}).content
        for format in ("pcm", "wav")
    )
    ours, heard, answer = _turn(url, pcm)
    cutter = SentenceCutter()
    sentence = next(iter(cutter.feed(answer)), answer).rstrip()
    tokens = post("/tokenize", json={"prompt": sentence, "add_special_tokens": False}).json()["count"]
    chat = {"messages": [{"role": "user", "content": heard}], "max_tokens": tokens, **GREEDY}
    parts = seconds(lambda: post("/v1/audio/transcriptions", files={"file": wav}))
    parts += seconds(lambda: post("/v1/chat/completions", json=chat))
    began = perf_counter()
    with client.stream(
        "POST", "/v1/audio/speech", json={"input": sentence, "response_format": "pcm", "seed": 1}
    ) as reply:
        sounds = reply.raise_for_status().iter_bytes()
        next(sounds)
        parts += perf_counter() - began
        list(sounds)
    return ours, parts


def _turn(url: str, question: bytes) -> tuple[float, str, str]:
    """The seconds from a question's commit to the first sound, what was heard, and the answer."""
    with connect(f"ws{url.removeprefix('http')}/v1/realtime", proxy=None) as socket:

        def send(kind: str, **fields: Any) -> None:
            socket.send(json.dumps({"type": kind, **fields}))

        def wait_for(kind: str) -> dict[str, Any]:
            while (event := json.loads(socket.recv()))["type"] != kind:
                if event["type"] in ("error", "response.done"):
                    raise StartError(f"The turn has failed: {event}")
            return event

        send("session.update", session={"audio": {"input": {"turn_detection": None}}})
        send("input_audio_buffer.append", audio=base64.b64encode(question).decode())
        send("session.update", session={"max_output_tokens": MOST_TOKENS, **GREEDY})
        for _ in range(2):  # a microphone's sound is there before it ends
            wait_for("session.updated")
        began = perf_counter()
        send("input_audio_buffer.commit")
        send("response.create")
        heard = wait_for("conversation.item.input_audio_transcription.completed")["transcript"]
        wait_for("response.output_audio.delta")
        waited = perf_counter() - began
        return waited, heard, wait_for("response.output_audio_transcript.done")["transcript"]
