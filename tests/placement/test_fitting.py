"""How the planner makes the published models fit: by sharing their weights, and by lowering their limits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.errors import NoRoom
from baton.launch.settings import load_config
from baton.placement.assignment import need_of
from baton.placement.shrinking import Limit, shrink_to_fit
from baton.stages.memory import GB

EDIT_CONTEXT, EDIT_STEP = 4098 + 4902, 3 * 4098  # tokens of BAGEL's, at 1024 pixels


def sharing(stages):
    return [stage.slots[0].shares_weights if stage.slots else stage.spec.shares_weights for stage in stages]


@pytest.mark.parametrize(
    ("gpus", "name", "quantization"),
    [("45", "bagel", None), ("24", "bagel", "fp8"), ("24", "bagel", "int8"), ("45", "mammoth", None)],
)
def test_a_model_fits_on_one_common_card_with_no_setting(placed, gpus, name, quantization):
    stages = placed(gpus, name, quantization=quantization)
    assert {(stage.spec.device, stage.spec.dtype, stage.spec.quantization) for stage in stages} == {
        ("cuda", "bfloat16", quantization)
    }


def test_tensors_that_both_stages_hold_count_once(placed):
    ar, diffusion = placed("80", "bagel")
    assert round((ar.budget.total + diffusion.budget.total - need_of([ar, diffusion])) / GB, 1) == 24.4
    ar, diffusion = placed("80", "bagel", options={"editing": False})
    assert round((ar.budget.total + diffusion.budget.total - need_of([ar, diffusion])) / GB, 1) == 12.2  # one expert


@pytest.mark.parametrize(
    ("gpus", "name", "options", "expected"),
    [
        ("80", "bagel", {}, [True, True]),
        ("80", "bagel", {"share_weights": False}, [False, False]),
        ("2x80", "bagel", {}, [False, False]),
        ("2x80", "bagel", {"share_weights": True}, [True, True]),
        ("80", "mammoth", {}, [False, False]),
        ("80", "mammoth", {"stages": {"diffusion": {"replicas": 2}}}, [False, True]),
        ("24", "minicpm", {"stages": {"ar": {"replicas": 2}}}, [True]),
        ("2x80", "bagel", {"stages": {"ar": {"engine": {"tensor_parallel_size": 2}}}}, [False, False]),
        ("0", "miniature", {}, [False, False]),
        ("0", "miniature", {"share_weights": True}, [True, True]),
        ("0", "bagel", {"quantization": "int8"}, [True, True]),
        ("0", "bagel", {"quantization": "int8", "memory": 64}, [False, False]),
    ],
)
def test_auto_shares_on_a_gpu_wherever_it_saves_memory_and_on_a_cpu_only_where_it_must(
    placed, gpus, name, options, expected
):
    assert sharing(placed(gpus, name, **options)) == expected


def test_without_sharing_bagel_needs_the_larger_card(placed):
    with pytest.raises(NoRoom, match="does not fit beside the others"):
        placed("45", "bagel", share_weights=False)


def test_limits_are_lowered_only_where_needed_and_never_below_one_edit(placed):
    placed("45", "bagel")
    assert placed.said == []
    ar, diffusion = placed("24", "bagel", quantization="int8")
    engine, drawing = ar.spec.section.engine, diffusion.spec.section
    assert EDIT_CONTEXT + 1000 < engine["max_model_len"] < 32768
    assert EDIT_CONTEXT + 1000 < drawing.pool_tokens < 65536
    assert (engine["max_num_batched_tokens"], drawing.step_tokens, drawing.vae_tile) == (4902, EDIT_STEP, 512)
    assert ar.slots[0].memory_options["kv_cache_memory_bytes"] > 57344 * (engine["max_model_len"] + 2 * 16)
    [line] = placed.said
    assert f"bagel: Lowered to fit: max_model_len from 32,768 to {engine['max_model_len']:,}," in line
    assert f"pool_tokens from 65,536 to {drawing.pool_tokens:,}" in line


@pytest.mark.parametrize(
    "stages", [{"diffusion": {"pool_tokens": 65536}}, {"ar": {"engine": {"max_model_len": 32768}}}]
)
def test_a_limit_that_the_user_has_set_stays_even_at_its_default(placed, stages):
    [model] = load_config({"models": [{"source": "x", "stages": stages}]}, [], ["diffusion=1"], {}).models
    with pytest.raises(NoRoom):
        placed("24", "bagel", quantization="int8", stages=model.stages)
    [model] = load_config({"models": [{"source": "x"}]}, [], ["diffusion=1"], {}).models
    assert placed("24", "bagel", quantization="int8", stages=model.stages)


@pytest.mark.parametrize(
    ("gpus", "cure"), [("rtx4090", "fp8"), ("rtx3090", "int8"), ("24", "int8"), ("0", "int8"), ("16", None)]
)
def test_it_never_quantises_unasked_but_names_the_type_that_would_fit(placed, gpus, cure):
    with pytest.raises(NoRoom) as caught:
        placed(gpus, "bagel")
    assert caught.value.quantization == cure
    assert not cure or placed(gpus, "bagel", quantization=cure)


def test_an_engine_on_a_cpu_that_is_nearly_full_is_told_the_size_of_its_cache(placed):
    tight, roomy = (placed("0", "bagel", quantization="int8", memory=memory)[0] for memory in (24, 64))
    assert tight.budget.kv < tight.spec.memory_options["kv_cache_memory_bytes"] < 1.05 * tight.budget.kv
    assert roomy.spec.memory_options == {}


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 900)), min_size=1, max_size=6), st.integers(0, 3000))
def test_what_is_lowered_fits_if_anything_does_and_could_not_be_higher(ranges, room):
    limits = [Limit("model", "ar", str(index), least + more, least) for index, (least, more) in enumerate(ranges)]

    def fits(values):
        return sum(values.get(limit, limit.usual) for limit in limits) <= room

    lowered = shrink_to_fit(limits, fits)
    assert fits(lowered) == (sum(limit.least for limit in limits) <= room)
    for limit, value in lowered.items():
        assert limit.least <= value < limit.usual
        assert not fits(lowered | {limit: limit.above(value)})


def test_new_weights_in_the_same_folder_or_new_options_get_another_holder(placed, published):
    def holder(**model):
        [identity] = {stage.spec.weights_id for stage in placed("80", "bagel", **model)}
        return identity

    before = holder()
    assert holder() == before
    assert len({before, holder(quantization="int8"), holder(options={"editing": False})}) == 3
    published["bagel"].weight_files[0].touch()
    assert holder() != before
