"""MammothModa2 at its published sizes, on the meta device."""

import pytest
import torch

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.family import DrawRequest, Turn
from baton.models.mammoth.ar.tokenizer import text_tokenizer
from baton.models.mammoth.family import COLUMNS, Mammoth
from baton.models.mammoth.painter import MammothPainter
from baton.models.mammoth.sizes import Sizes
from baton.models.painter import Context
from baton.models.size import SizeWish
from tests.models.mammoth.published import AR, DIFFUSION
from tests.support.meta import Watch, assert_asks_for, engine_model
from tests.support.servers import MAMMOTH


@pytest.fixture(scope="module")
def checkpoint(published):
    return published["mammoth"]


@pytest.fixture(scope="module")
def painter(checkpoint):
    with torch.device("meta"):
        return MammothPainter.build(checkpoint).allocate(torch.device("meta"), torch.bfloat16)


def plan(checkpoint, **wish):
    return Mammoth.at(str(checkpoint.folder)).plan_drawing(
        DrawRequest([Turn("user", ["x"])], SizeWish(**wish), [0], {})
    )


def test_the_ar_stage_asks_for_exactly_its_own_tensors(checkpoint):
    assert len(checkpoint.shapes) == 1391
    with engine_model(checkpoint) as model:
        assert_asks_for(model, AR, padding=2 * 32 * 3584)  # vLLM rounds two tables of 32,800 rows up to 64s
        model.weight_table().verify(checkpoint.shapes)


def test_the_diffusion_stage_asks_for_exactly_its_own_tensors(checkpoint, painter):
    decoder = {name: shape for name, shape in checkpoint.shapes.items() if name.startswith("gen_vae.decoder.")}
    assert_asks_for(painter, DIFFUSION | decoder)
    painter.weight_table().verify(checkpoint.shapes)


def test_a_step_pads_no_job_and_never_needs_the_host(checkpoint, painter):
    canvases = []
    for drawing in (plan(checkpoint), plan(checkpoint, width=64, height=32)):
        [prompts] = drawing.contexts([[152072] * drawing.generations[0].max_tokens])
        rows = [torch.empty(4, len(prompt), 4, 256, device="meta", dtype=torch.bfloat16) for prompt in prompts]
        canvases.append(painter.start(drawing.settings, [Context((one,), 0) for one in rows], drawing.size, 0))
    tokens = sum(canvas.tokens for canvas in canvases)
    with Watch() as watch:
        painter.step(canvases)
    assert watch.devices == {"meta"}
    assert watch.rows(2 * 10240) == {4096 + 8, tokens}  # the noise refiner once a job; no context is refined again
    assert painter.decode(canvases[0].latent).shape == (1024, 1024, 3)


@pytest.mark.parametrize(
    ("width", "height", "rows", "columns"),
    [(1024, 1024, 32, 32), (512, 512, 32, 32), (1536, 1024, 26, 39), (96, 64, 4, 6)],
)
def test_the_default_grid_keeps_the_shape_with_about_1024_cells(checkpoint, width, height, rows, columns):
    [generation] = plan(checkpoint, width=width, height=height).generations
    assert (generation.max_tokens, generation.options[COLUMNS]) == (rows * (columns + 1), columns)


@pytest.mark.parametrize(("moe_type", "layers"), [("none", []), ("ffn", [0, 1, 2, 3]), ("ffn-2:4", [2, 3])])
def test_a_known_moe_type_names_its_layers(moe_type, layers):
    config = Checkpoint(MAMMOTH).config
    config["llm_config"]["text_config"]["moe_type"] = moe_type
    assert list(Sizes.read(config).language.expert_layers) == layers


def test_another_moe_type_is_refused_by_name():
    config = Checkpoint(MAMMOTH).config
    config["llm_config"]["text_config"]["moe_type"] = "ffn_attention-1:3"
    with pytest.raises(StartError, match="ffn_attention-1:3"):
        Sizes.read(config)


def test_the_gateway_and_the_engine_tokenise_alike():
    text = "<|im_start|>It's 12 <|not a token|>  Cafe\u0301 海\n\n<tool_call><|<|im_end|>"
    assert Mammoth(Checkpoint(MAMMOTH)).tokenizer.encode(text) == text_tokenizer(Checkpoint(MAMMOTH)).encode(text)


def test_a_step_reads_only_the_experts_that_its_tokens_need():
    with engine_model(Checkpoint(MAMMOTH)) as model:
        experts, hidden = model.decoder.layers[1].mlp.to_empty(device="cpu"), torch.zeros(3, 64, device="cpu")
        for routes, rows in [([1, 1, 1], {3}), ([0, 1, 0], {1, 2})]:
            with Watch() as watch, torch.no_grad():
                experts(hidden, torch.tensor(routes, dtype=torch.int32, device="cpu")[:, None])
            assert watch.rows(2 * 128) == rows


def test_on_a_device_routing_never_needs_the_host(checkpoint):
    """What a CUDA graph needs: the same operations and shapes, whatever the tokens are."""
    with engine_model(checkpoint) as model, torch.no_grad():
        hidden, routes = torch.empty(5, 3584), torch.empty(5, 1, dtype=torch.int32)
        with Watch() as watch:
            assert model.decoder.layers[20].mlp(hidden, routes).shape == (5, 3584)
    assert watch.devices == {"meta"}
