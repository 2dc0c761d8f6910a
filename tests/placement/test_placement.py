"""Where the published models go on machines that people have."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from baton.errors import NoRoom, StartError
from baton.launch.settings import load_config
from baton.placement.assignment import USABLE
from baton.placement.machine import Machine
from baton.stages.memory import GB

FAMILIES = ("bagel", "mammoth", "voxtral", "minicpm")
ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PARALLEL = {"ar": {"engine": {"tensor_parallel_size": 2}}}


def gpus_of(stages):
    return [[",".join(slot.gpus) for slot in stage.slots] for stage in stages]


@pytest.mark.parametrize(
    ("gpus", "fitting"), [("1x24", {"voxtral", "minicpm"}), ("1x80", set(FAMILIES)), ("4x80", set(FAMILIES))]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_one_model(placed, gpus, fitting, name):
    if name not in fitting:
        with pytest.raises(NoRoom, match=r"stage does not fit: it needs \d+.* What would help: a GPU of \d+ GB"):
            placed(gpus, name)
        return
    stages = placed(gpus, name)
    assert len({gpu for [gpu] in gpus_of(stages)}) == (len(stages) if gpus == "4x80" else 1)


def test_all_models(placed):
    for gpus, reason in (("1x24", "does not fit"), ("1x64", "does not fit beside the others.*another GPU")):
        with pytest.raises(NoRoom, match=reason):
            placed(gpus, *FAMILIES)
    stages = placed("4x80", *FAMILIES)
    assert {gpu for [gpu] in gpus_of(stages)} == set("0123")
    assert len(placed("1x24", "voxtral", "minicpm")) == 3


def test_weights_are_each_stages_own(placed):
    def billions(*arguments, **model):
        return [round(stage.budget.weights / 2e9, 1) for stage in placed("4x80", *arguments, **model)]

    assert billions("bagel") == [14.6, 13.1]
    assert billions("bagel", options={"editing": False}) == [8.1, 13.1]
    assert billions("bagel", stages={"ar": {"engine": {"tensor_parallel_size": 2}}}) == [7.3, 13.1]
    assert billions("bagel", stages={"ar": {"engine": {"quantization": "fp8"}}}) == [7.7, 13.1]
    assert billions("bagel", quantization="fp8") == billions("bagel", quantization="int8") == [7.7, 6.6]
    assert billions("minicpm") == [1.3]


def test_kv_follows_the_context_and_the_pool(placed):
    stages = {"ar": {"engine": {"max_model_len": 1000}}, "diffusion": {"pool_tokens": 3000}}
    assert [stage.budget.kv for stage in placed("1x80", "bagel", stages=stages)] == [57344 * 1000, 57344 * 3000]
    assert placed("1x80", "minicpm", stages=stages)[0].budget.kv == 6 * 2 * 2 * 256 * 2 * 1000 + 128 * 18 * 2**20


def test_what_a_gpu_has_to_spare_goes_to_the_engine(placed):
    ar, acoustic = placed("1x80", "voxtral")
    assert acoustic.slots[0].share * USABLE * 80 * GB == pytest.approx(acoustic.budget.total)
    assert ar.slots[0].share == pytest.approx(1 - acoustic.slots[0].share)


@pytest.mark.parametrize(
    ("gpus", "stages", "expected"),
    [
        ("4x80", {"diffusion": {"replicas": 3}}, {"0", "1", "2", "3"}),
        ("3x40", {"ar": {"engine": {"tensor_parallel_size": 2}}}, {"0,1", "2"}),
        ("4x80", {"ar": {"gpus": [3]}, "diffusion": {"gpus": [3]}}, {"3"}),
        ("1x24,1x80", {}, {"1"}),
    ],
)
def test_replicas_go_where_there_is_room_and_they_are_allowed(placed, gpus, stages, expected):
    assert {slot for some in gpus_of(placed(gpus, "bagel", stages=stages)) for slot in some} == expected


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        ("0", {}, [("cpu", "float32")] * 2),
        ("0", {"has_bfloat16": True}, [("cpu", "bfloat16")] * 2),
        ("24", {}, [("cuda", "bfloat16")] * 2),
        ("24", {"device": "cpu"}, [("cpu", "float32")] * 2),
        ("24", {"stages": {"diffusion": {"device": "cpu"}}}, [("cuda", "bfloat16"), ("cpu", "bfloat16")]),
    ],
)
def test_auto_looks_at_the_machine(placed, gpus, options, expected):
    assert [(stage.spec.device, stage.spec.dtype) for stage in placed(gpus, "miniature", **options)] == expected


@pytest.mark.parametrize(
    ("gpus", "name", "options", "reason"),
    [
        ("0", "miniature", {"device": "cuda"}, "no GPU"),
        ("0", "bagel", {}, "on the CPU do not fit.*bfloat16"),
        ("80", "bagel", {"stages": {"ar": {"engine": {"tensor_parallel_size": 2}}}}, "needs 2 GPUs"),
        ("80", "bagel", {"stages": {"ar": {"gpus": [1]}}}, "names GPU 1"),
        ("80", "bagel", {"stages": {"ar": {"adapters": {"a": "b"}}}}, "cannot honour the option adapters"),
        ("80", "bagel", {"options": {"editting": False}}, "did you mean editing"),
        ("80", "minicpm", {"stages": {"ar": {"engine": {"mm_processor_kwargs": {"slice_mode": 0}}}}}, "slice_mode"),
        ("80", "bagel", {"stages": {"ar": {"engine": {"gpu_memory_utilization": 0.9}}}}, "at most 0.8"),
        (
            "80",
            "bagel",
            {"stages": {"ar": {"engine": {"cpu_offload_gb": 9}}}},
            "cannot honour the option cpu_offload_gb",
        ),
        ("2x80", "minicpm", {"share_weights": True, "stages": PARALLEL}, "since its engine is split"),
        ("two", "bagel", {}, "COUNTxGB"),
    ],
)
def test_what_cannot_be_is_named(placed, gpus, name, options, reason):
    with pytest.raises(StartError, match=reason):
        placed(gpus, name, **options)


def first_gpu(**changes):
    return lambda machine: replace(machine, gpus=(replace(machine.gpus[0], **changes), *machine.gpus[1:]))


def test_what_other_programs_hold_is_left_to_them(placed):
    assert gpus_of(placed("2x24", "minicpm", alter=first_gpu(taken=5 * GB))) == [["1"]]
    [[slot]] = [stage.slots for stage in placed("24", "minicpm", alter=first_gpu(taken=5 * GB))]
    assert 18 < slot.share * USABLE * 24 < 19


def test_a_gpu_without_bfloat16_draws_in_float32(placed):
    assert {stage.spec.dtype for stage in placed("16", "miniature", alter=first_gpu(capability=(7, 5)))} == {"float32"}


def test_on_a_cluster_of_others_a_parallel_engine_has_its_gpus_to_itself(placed):
    options = {
        "stages": {"ar": {"engine": {"tensor_parallel_size": 2}}},
        "alter": lambda one: replace(one, is_own=False),
    }
    assert gpus_of(placed("3x80", "bagel", **options)) == [["0,1"], ["2"]]
    with pytest.raises(NoRoom):
        placed("2x80", "bagel", **options)


def test_by_force_the_stages_share_a_gpu_in_proportion(placed):
    stages = placed("48", "bagel", by_force=True, share_weights=False)
    assert [round(stage.slots[0].share, 1) for stage in stages] == [0.5, 0.5]


def test_a_small_model_decodes_on_one_thread_and_denoises_on_all(placed):
    assert [stage.spec.threads for stage in placed("0", "miniature", stages={"diffusion": {"replicas": 2}})] == [1, 8]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_example_fits_on_what_its_first_line_says(placed, name):
    file = DEPLOY / f"{name}.yaml"
    [model] = load_config(file, [], [], {}).models
    claims = re.findall(r"on (one|two) (?:GPU )?of (\d+)", file.read_text().partition("\n")[0])
    assert claims
    for count, size in claims:
        assert placed(
            f"{1 + (count == 'two')}x{size}",
            name,
            **model.model_dump(include={"options", "stages"}, exclude_unset=True),
        )


def test_each_row_of_the_readmes_table_fits(placed):
    rows = re.findall(
        r"^\| (BAGEL|Mammoth|Voxtral|MiniCPM)[^|]*\| (\d+) GB[^|]*\| `([^`]+)`", (ROOT / "README.md").read_text(), re.M
    )
    assert len(rows) >= 6
    for title, size, command in rows:
        assert placed(size, title.lower(), quantization=command.partition("--quantization ")[2] or None)


@pytest.mark.parametrize(
    ("gpus", "sizes"), [("l40s", [45]), ("2xH100", [80, 80]), ("RTX 4090, 2x48", [24, 48, 48]), ("a100-40", [40])]
)
def test_cards_are_known_by_name(gpus, sizes):
    assert [round(gpu.memory / GB) for gpu in Machine.here().with_gpus(gpus).gpus] == sizes


def test_what_a_class_of_vllms_own_offloads_counts_on_the_host_and_not_on_the_gpu(placed):
    def weights(gigabytes):
        [stage] = placed("24", "minicpm", stages={"ar": {"engine": {"cpu_offload_gb": gigabytes}}})
        return stage.budget.weights

    assert weights(1) == weights(0) - GB
    assert 0 < weights(99) < weights(1)  # embeddings stay
    with pytest.raises(NoRoom, match="a lower cpu_offload_gb"):
        placed("24", "minicpm", stages={"ar": {"engine": {"cpu_offload_gb": 1}}}, memory=1.5)
