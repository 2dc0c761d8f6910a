"""With shared weights every answer is the same, and no death makes a replica read its checkpoint again."""

import shutil

import pytest

from baton.models.checkpoint import Checkpoint
from baton.models.hub.source import fetch_checkpoint
from tests.support.cases import cases_of, check_together
from tests.support.chat import text
from tests.support.servers import (
    BAGEL,
    MAMMOTH,
    MINICPM,
    SMOLLM,
    VOXTRAL,
    engine_of,
    is_gone,
    running,
    shared_blocks,
    write_config,
)

pytestmark = pytest.mark.slow

MINIATURES = {"bagel": BAGEL, "mammoth": MAMMOTH, "voxtral": VOXTRAL, "minicpm": MINICPM}


def erase_values(file):
    """Leaves the header, so that a replica which read the file would start, and give wrong answers."""
    size = file.stat().st_size
    with file.open("r+b") as opened:
        opened.truncate(8 + int.from_bytes(opened.read(8), "little"))
        opened.truncate(size)


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    """Once it has started, its checkpoints hold nothing but zeros. `chat` has a head that is tied to its embeddings."""
    folder = tmp_path_factory.mktemp("sharing")
    sources = MINIATURES | {"chat": fetch_checkpoint(SMOLLM).folder}
    copies = {name: shutil.copytree(source, folder / name) for name, source in sources.items()}
    shutil.copy(VOXTRAL.parent / "cloning" / "consolidated-encoder.safetensors", copies["voxtral"])
    models = [{"name": name, "source": str(copy), "share_weights": True} for name, copy in copies.items()]
    with running("--config", write_config(folder, *models)) as server:
        for copy in copies.values():
            for file in Checkpoint(copy).weight_files:
                erase_values(file)
        yield server


def check_cases(server, name):
    check_together(cases_of(MINIATURES[name].parent.name), server.client, name)


def replace_replicas(server, model=None):
    doomed = server.processes(model, None)
    for actor in doomed:
        actor.kill()
    server.wait_until(lambda: all(map(is_gone, doomed)))
    server.wait_until(lambda: len(server.processes(model, None)) == len(doomed) and server.is_idle(), seconds=400)


def held_by_holders(server):
    return set().union(*map(shared_blocks, server.holders()))


@pytest.mark.parametrize("name", MINIATURES)
def test_every_reference_case_passes(sharing, name):
    check_cases(sharing, name)


def test_bagels_stages_map_one_block_of_layers_and_each_one_of_its_own(sharing):
    [actor], [painter] = sharing.processes("bagel", "ar"), sharing.processes("bagel", "diffusion")
    of_engine, of_painter = shared_blocks(engine_of(actor)), shared_blocks(painter)
    assert (len(of_engine), len(of_painter), len(of_engine & of_painter)) == (2, 2, 1)
    assert of_engine | of_painter in map(shared_blocks, sharing.holders())


def test_after_the_holders_die_and_then_every_replica_the_weights_are_still_the_same_copy(sharing):
    question = {"temperature": 0, "max_tokens": 16}
    answer, blocks = text(sharing, "chat", "What is the capital of France?", **question), held_by_holders(sharing)
    assert "Paris" in answer
    *killed, frozen = holders = sharing.holders()
    frozen.suspend()
    for holder in killed:
        holder.kill()
    check_cases(sharing, "bagel")
    sharing.wait_until(lambda: all(map(is_gone, holders)) and held_by_holders(sharing) == blocks)
    assert set(sharing.metric("baton_restarts_total")) == {0}

    replace_replicas(sharing)
    for name in MINIATURES:
        check_cases(sharing, name)
    assert text(sharing, "chat", "What is the capital of France?", **question) == answer
    assert held_by_holders(sharing) == blocks
