"""Damaged files, and what counts as a fault."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.support.audio import ffmpeg
from tests.support.cases import data_url
from tests.support.servers import VOXTRAL


def fault_in(response):
    is_stream = "event-stream" in str(response.headers.get("content-type"))
    if response.status_code >= 500 or (is_stream and 'data: {"error"' in response.text):
        return response.text[-300:]
    return next((response.text[:300] for mark in ("Traceback", "site-packages") if mark in response.text), None)


def assert_no_fault(server, route, bodies):
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda body: server.http.post(route, json=body), bodies))
    assert not [
        (str(body)[-90:], fault) for body, one in zip(bodies, responses, strict=True) if (fault := fault_in(one))
    ]
    return {response.status_code for response in responses}


def mutations(content, count):
    """Bytes changed, mostly in the header; and a piece cut out, doubled, or cut off."""
    chance = random.Random(len(content))
    for _ in range(count):
        changed = bytearray(content)
        for _ in range(chance.randint(1, 6)):
            changed[chance.randrange(chance.choice([min(64, len(content)), len(content)]))] = chance.choice(
                [0, 255, chance.randrange(256)]
            )
        start, stop = sorted(chance.sample(range(len(content)), 2))
        yield bytes(
            chance.choice(
                [changed, changed, changed[:start] + changed[stop:], changed[:stop] + changed[start:], changed[:stop]]
            )
        )


def mutated_clips():
    clip = (VOXTRAL.parent / "cases" / "in_voice.wav").read_bytes()
    return [
        data_url(one)
        for format in ("wav", "mp3", "flac", "ogg", "webm")
        for one in mutations(ffmpeg(clip, "-f", format), 12)
    ]
