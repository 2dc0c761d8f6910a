"""With two replicas of each stage, the death of one loses no request."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.recovery.storm import Storm
from tests.support.cases import assert_same_image, case_of, cases_of, check_together, noise_png, sound_of
from tests.support.chat import ask, picture, text
from tests.support.servers import BAGEL, VOXTRAL, engine_of, is_gone, running

pytestmark = pytest.mark.slow

CASES = cases_of("bagel")


@pytest.fixture(scope="module")
def pairs():
    stages = (f"--replicas={stage}=2" for stage in ("ar", "diffusion", "acoustic"))
    with running(f"bagel={BAGEL}", f"voxtral={VOXTRAL}", *stages) as server:
        yield server


def busy(server, model, stage):
    server.wait_until(lambda: any(row["running"] for row in server.replicas(model, stage)))
    rows = server.replicas(model, stage)
    return next(one for one, row in zip(server.processes(model, stage), rows, strict=False) if row["running"])


def test_every_case_in_every_way(pairs):
    for case in CASES:
        case.check(pairs.client, "bagel")
    check_together(CASES, pairs.client, "bagel")
    replicas = pairs.replicas("bagel")
    assert len({replica["pid"] for replica in replicas}) == 4
    assert all(
        replica["counters"]["images" if replica["stage"] == "diffusion" else "prefilled_tokens"] for replica in replicas
    )


def test_a_thought_a_picture_and_a_conversation_return_to_the_replica_that_has_their_prefix(pairs):
    with pairs.counting("bagel") as done:
        for seed in range(6):
            fields = {"num_inference_steps": 2, "think": True, "max_think_tokens": 2}
            for prompt in ("red", "green"):
                pairs.client.images.edit(prompt=prompt, image=noise_png(seed), extra_body=fields)
                ask(pairs, "bagel", [picture(noise_png(100 + seed))], prompt, max_tokens=1)
    assert done["encoded_items"] == 6 * 3  # an edit's picture by the VAE and the ViT, and a chat's by the ViT
    with pairs.counting("bagel") as done:
        for seed in range(6):
            turns = [f"{seed}" * 64]
            ask(pairs, "bagel", *turns, max_tokens=1)
            ask(pairs, "bagel", *turns, {"role": "assistant", "content": "Yes."}, "More.", max_tokens=1)
    assert done["cached_tokens"] == 6 * 64


def test_a_producer_that_wakes_and_finishes_a_write_that_was_given_up_spoils_no_other_job(pairs):
    def held():
        return sum(replica["held_blocks"] for replica in pairs.replicas("bagel", "diffusion"))

    engines = [engine_of(actor) for actor in pairs.processes("bagel", "ar")]
    for engine in engines:
        engine.suspend()
    with pairs.client.images.generate(prompt="dropped", stream=True):
        pairs.wait_until(lambda: held() == 1)
    with ThreadPoolExecutor(1) as pool:
        time.sleep(1)
        assert held() == 1
        others = pool.submit(check_together, CASES[2:6], pairs.client, "bagel")
        pairs.wait_until(lambda: held() > 1)
        for engine in engines:
            engine.resume()
        others.result()
    pairs.wait_until(pairs.is_idle)
    assert not any(map(is_gone, engines))


def test_speech_goes_on_from_its_last_frame_when_both_its_replicas_die(pairs):
    case = case_of("voxtral_tts", "long")
    body = case.content["body"] | {"model": "voxtral", "stream_format": "sse", "response_format": "pcm"}
    engines = {actor: engine_of(actor) for actor in pairs.processes("voxtral", "ar")}
    with pairs.http.stream("POST", "/v1/audio/speech", json=body) as reply:
        pieces = reply.iter_text()
        events = next(pieces)
        for engine in engines.values():
            engine.suspend()
        writer, decoder = busy(pairs, "voxtral", "ar"), busy(pairs, "voxtral", "acoustic")
        for engine in engines.values():
            engine.resume() if engine != engines[writer] else engine.kill()
        decoder.kill()
        events += "".join(pieces)
    case.check_sound(sound := sound_of(events))
    pairs.wait_until(lambda: is_gone(writer))
    [survivor] = [row for row in pairs.replicas("voxtral", "ar") if row["pid"] in {actor.pid for actor in engines}]
    assert 0 < survivor["counters"]["generated_tokens"] <= len(sound) // 3840  # all would be one more, for the end


def test_a_drawing_whose_replica_dies_after_a_preview_comes_out_the_same(pairs):
    options = {"prompt": "a fox", "extra_body": {"seed": 1, "num_inference_steps": 200}}
    events = pairs.client.images.generate(**options, stream=True, partial_images=3)
    first = next(events)
    busy(pairs, "bagel", "diffusion").kill()
    *previews, final = first, *events
    assert [preview.partial_image_index for preview in previews] == [0, 1, 2]
    assert_same_image(final.b64_json, pairs.client.images.generate(**options).data[0].b64_json)
    assert pairs.metric("baton_retries_total", model="bagel", route="/v1/images/generations") == [1]


def test_when_an_actor_freezes_a_begun_text_and_all_else_go_on_elsewhere(pairs):
    options = {"max_tokens": 1500, "ignore_eos": True}
    chunks = ask(pairs, "bagel", "Go on.", stream=True, **options)
    next(chunks)
    survivors = pairs.processes("bagel", "diffusion")
    (frozen := busy(pairs, "bagel", "ar")).suspend()
    engine = engine_of(frozen)
    assert [row["state"] for row in pairs.replicas("bagel", "ar")] == ["ready", "unavailable"]
    check_together(CASES, pairs.client, "bagel")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text(
        pairs, "bagel", "Go on.", **options
    )
    pairs.wait_until(lambda: is_gone(frozen) and not engine.is_running())  # not even as a zombie
    assert not any(map(is_gone, survivors))


def test_a_short_storm(pairs):
    Storm(pairs, {"bagel": "bagel", "voxtral": "voxtral_tts"}).run(requests=80, blows=2)
