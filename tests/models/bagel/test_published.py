"""BAGEL at its published sizes, on the meta device."""

import pytest
import torch
from PIL import Image

from baton.errors import StartError
from baton.models.bagel.family import Bagel
from baton.models.bagel.fields import DrawFields
from baton.models.bagel.painter import BagelPainter
from baton.models.bagel.settings import Settings
from baton.models.family import DrawRequest, Turn
from baton.models.painter import Context
from baton.models.size import Size, SizeWish
from tests.models.bagel.published import FILES
from tests.support.meta import Watch, assert_asks_for, engine_model

SHAPES = FILES["ema.safetensors"] | FILES["ae.safetensors"]
AR_ONLY = ("vit_", "connector.", "encoder.", "language_model.lm_head.", "language_model.model.norm.")
DIFFUSION_ONLY = ("decoder.", "llm2vae.", "language_model.model.norm_moe_gen.")


def without(prefixes):
    return {name: shape for name, shape in SHAPES.items() if not name.startswith(prefixes)}


@pytest.fixture(scope="module")
def checkpoint(published):
    return published["bagel"]


@pytest.fixture(scope="module")
def painter(checkpoint):
    with torch.device("meta"):
        return BagelPainter.build(checkpoint).allocate(torch.device("meta"), torch.bfloat16)


def test_the_ar_stage_asks_for_exactly_its_own_tensors(checkpoint):
    assert [len(shapes) for shapes in FILES.values()] == [1223, 244]
    with engine_model(checkpoint) as model:
        assert_asks_for(model, without(DIFFUSION_ONLY))
        model.weight_table().verify(SHAPES)


def test_without_editing_the_ar_stage_holds_one_expert_and_no_vae(checkpoint):
    kept = without((*DIFFUSION_ONLY, "encoder.", "vae2llm.", "time_embedder.", "latent_pos_embed."))
    with engine_model(checkpoint, editing=False) as model:
        assert_asks_for(model, {name: shape for name, shape in kept.items() if "_moe_gen" not in name})
        model.weight_table().verify(SHAPES)


def test_the_diffusion_stage_asks_for_exactly_its_own_tensors(painter):
    assert_asks_for(painter, without(AR_ONLY), unread=(152064 - 2) * 3584)  # of the embeddings, only the markers
    painter.weight_table().verify(SHAPES)


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"extra.weight": (1,)}, "unexpected tensor: extra.weight"), ({"llm2vae.bias": (63,)}, r"llm2vae.bias .*\[63\]")],
)
def test_an_unexpected_or_misshapen_tensor_is_named(painter, change, reason):
    with pytest.raises(StartError, match=reason):
        painter.weight_table().verify(SHAPES | change)


def test_a_step_pads_no_job_and_never_needs_the_host(painter):
    """A meta tensor has no values, so any wait for the device would raise."""
    contexts = [
        Context((torch.empty(28, rows, 4, 256, device="meta", dtype=torch.bfloat16),), 9) for rows in (9000, 30, 5)
    ]
    canvases = [
        painter.start(Settings.of(DrawFields(cfg_renorm_type="text_channel")), contexts, Size(1024, 1024), 0),
        painter.start(Settings.of(DrawFields(cfg_text_scale=1)), contexts[1:2], Size(32, 48), 0),
    ]
    with Watch() as watch:
        painter.step(canvases)
    assert watch.devices == {"meta"}
    assert watch.rows(2 * 18944) == {
        3 * 4096 + 6,
        4 * 2,
    }  # the latent tokens of all branches at once, and their markers
    assert painter.decode(canvases[0].latent).shape == (1024, 1024, 3)


@pytest.mark.parametrize(
    ("given", "for_vae", "for_vit"), [((1920, 1080), (1024, 576), (980, 546)), ((640, 480), (688, 512), (686, 518))]
)
def test_an_input_is_resized_as_the_authors_do(checkpoint, given, for_vae, for_vit):
    drawing = Bagel(checkpoint).plan_drawing(
        DrawRequest([Turn("user", [Image.new("RGB", given), "x"])], SizeWish(), [0], {})
    )
    assert [item.data.shape[1::-1] for item in drawing.inputs.items] == [for_vae, for_vit]
    assert drawing.size[::-1] == for_vae


def test_openais_wide_size_is_drawn_at_the_nearest_of_its_shape(checkpoint):
    assert (
        str(Bagel(checkpoint).plan_drawing(DrawRequest([Turn("user", ["x"])], SizeWish(1536, 1024), [0], {})).size)
        == "1024x688"
    )
