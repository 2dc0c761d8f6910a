"""The C kernels against their formulas in float64, at this machine's vector width and at the narrower ones."""

import platform
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from baton.kernels import quantisation
from baton.kernels.native import library, operations
from baton.kernels.native.replay import Recording
from baton.kernels.packed_linear import pack

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
NARROWER = ["haswell", "x86-64"] if platform.machine() == "x86_64" and torch.cpu.get_capabilities()["avx2"] else []


@pytest.fixture(autouse=True, scope="module", params=["native", *NARROWER])
def _built_for(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "FLAGS", [flag.replace("native", request.param) for flag in library.FLAGS])
        library.library.cache_clear()
        assert library.library() is not None
        yield
    library.library.cache_clear()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_rounds_to(result, exact):
    """Within float32's error over a long sum, or within one rounding to bfloat16."""
    tolerance = 1e-6 if result.dtype == torch.float32 else 2**-8
    assert (result - exact).norm() <= tolerance * exact.norm()


@TYPES
@pytest.mark.parametrize("rows", [1, 2, 7, 16, 29, 301])
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (1, 2), (45, 70), (1100, 600)])
def test_a_product_is_right_and_a_row_has_the_same_one_in_any_batch(dtype, rows, width, depth):
    weight, bias = torch.randn(width, depth).bfloat16().to(dtype), torch.randn(width).to(dtype)
    if dtype == torch.bfloat16 and not operations.PackedWeight.takes(weight):
        pytest.skip("these kernels have no product in bfloat16 for this CPU or depth")
    product, given = operations.PackedWeight(weight), torch.randn(rows, depth + 3).to(dtype)[:, :depth]
    assert_rounds_to(product(given, bias), given.double() @ weight.double().T + bias)
    assert torch.equal(product(given[-1:], None)[0], product(given, None)[-1])


def test_a_weight_that_bfloat16_would_round_keeps_its_bits_and_wrong_rows_are_refused():
    assert isinstance(pack(torch.randn(8, 8).bfloat16().float()), operations.PackedWeight)
    assert not isinstance(pack(torch.randn(8, 8)), operations.PackedWeight)
    for rows in (torch.ones(1, 9), torch.ones(1, 8, dtype=torch.bfloat16)):
        with pytest.raises(TypeError, match=r"takes 8 of torch\.float32"):
            pack(torch.ones(8, 8))(rows, None)


@TYPES
@pytest.mark.parametrize("count", [0, 1, 45, 1700])
def test_an_int8_product_has_the_same_bits_with_the_kernels_as_without(dtype, count):
    rows = torch.randn(count, 75).to(dtype)[:, :70]
    rows[3:4], rows[4:5, 9] = 0, torch.nan
    weight = quantisation.quantise(torch.randn(2600, 70), torch.int8)
    ours, plain = quantisation._int8_with_kernels(rows, *weight), quantisation._int8_product(rows, *weight)
    torch.testing.assert_close(ours, plain.to(dtype), rtol=0, atol=0, equal_nan=True)


SHAPES = [(1, 1, 2, 8), (45, 300, 6, 72), (9, 113, 2, 15), (33, 227, 4, 30), (150, 2000, 14, 128)]


def attention_in(dtype, queries, keys, values, mask=None):
    parts = (part.to(dtype).transpose(0, 1)[None] for part in (queries, keys, values))
    return scaled_dot_product_attention(*parts, mask, enable_gqa=True)[0].transpose(0, 1)


@TYPES
@pytest.mark.parametrize(("tokens", "keys", "heads", "size"), SHAPES)
def test_attention_errs_at_most_twice_as_much_as_torchs_own(dtype, tokens, keys, heads, size):
    queries, rows = 3 * torch.randn(tokens, heads, size).to(dtype), torch.randn(keys, 2, 2 * size).to(dtype)
    operands = queries, *rows.chunk(2, -1)
    result, logarithms = operations.attend(*operands, size**-0.5)
    exact = attention_in(torch.float64, *operands)
    assert (result - exact).norm() <= 2 * (attention_in(dtype, *operands) - exact).norm()
    scores = torch.einsum("thd,khd->thk", queries.double(), operands[1].double().repeat_interleave(heads // 2, 1))
    assert_rounds_to(logarithms, (scores * size**-0.5).logsumexp(2))


@TYPES
def test_a_query_sees_only_its_range_of_the_chosen_slots(dtype):
    queries, slots = torch.randn(40, 4, 16).to(dtype), torch.randperm(900)[:500]
    cache = torch.full((900, 2, 32), torch.nan, dtype=dtype)
    cache[slots] = torch.randn(500, 2, 32).to(dtype)
    ranges = torch.randint(500, (40, 2)).sort().values
    mask = (ranges[:, :1] <= torch.arange(500)) & (torch.arange(500) <= ranges[:, 1:])
    result, _ = operations.attend(queries, *cache.chunk(2, -1), 0.25, slots, ranges)
    assert_rounds_to(result, attention_in(torch.float64, queries, *cache[slots].chunk(2, -1), mask))


@TYPES
@pytest.mark.parametrize("size", [24, 64, 128])
def test_a_decoding_request_reads_its_blocks_and_one_that_prefills_is_passed_over(dtype, size):
    cache, blocks = torch.full((640, 2, 2 * size), torch.nan, dtype=dtype), np.random.default_rng(0).permutation(40)
    slots = torch.tensor([blocks[20 + token // 16] * 16 + token % 16 for token in range(150)])
    queries, (keys, values) = torch.randn(3, 6, size).to(dtype), torch.randn(2, 150, 2, size).to(dtype)
    operations.cache_tokens(cache, keys, values, slots)
    tables = tuple(np.array(table, np.int32) for table in (blocks.reshape(2, 20), [0, 2, 3], [2, 150]))
    operations.attend_paged(output := torch.zeros_like(queries), queries, cache, tables, 16, 0, size**-0.5)
    assert not output[:2].any()
    assert_rounds_to(output[2:], attention_in(torch.float64, queries[2:], keys, values))


@TYPES
def test_norm_gate_and_rope(dtype):
    rows, residual, weight = (torch.randn(shape).to(dtype) for shape in ((5, 72), (5, 72), (72,)))
    total = rows.double() + residual
    normed, summed = operations.rms_norm(rows, residual, weight, 1e-6)
    assert_rounds_to(summed, total)
    assert_rounds_to(normed, torch.rms_norm(total, [72], weight.double(), 1e-6))
    gate, up = (30 * rows).double().chunk(2, 1)
    assert_rounds_to(operations.silu_gate(30 * rows), silu(gate) * up)
    table, positions = torch.randn(9, 16).to(dtype), torch.tensor([8, 0, 3, 3, 1])
    cos, sin = table.double()[positions, None].chunk(2, -1)
    first, second, rest = rows[:, 24:].double().view(5, 2, 24).split(8, -1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    assert_rounds_to(operations.rotate(rows[:, 24:], positions, table, 24), turned.flatten(1))


@TYPES
def test_a_number_that_is_not_one_reaches_the_result(dtype):
    rows = torch.randn(300, 1, 16).to(dtype)
    rows[7, 0, 0] = torch.nan
    assert operations.silu_gate(rows)[7, 0, 0].isnan()
    assert operations.attend(rows[:1], rows, torch.ones_like(rows), 1)[0].isnan().all()


def test_a_replay_reads_the_new_contents_of_the_same_buffers():
    table, product, ids = torch.randn(9, 32), pack(torch.randn(64, 32).bfloat16().float()), torch.tensor([1, 2])

    def step():
        gated = operations.silu_gate(product(torch.nn.functional.embedding(ids, table), None))
        return gated.T.reshape(-1) * 2

    with torch.inference_mode():
        first, replay = Recording().run(step)
        assert torch.equal(first, step())
        ids += 3
        assert torch.equal(replay(), step())
        assert not torch.equal(first, step())


def test_a_replay_reuses_the_memory_of_a_tensor_only_after_its_last_use():
    given = torch.randn(4, 64)

    def step():
        kept = hidden = given * 2
        for _ in range(5):
            halves = hidden.chunk(2, 1)
            hidden = torch.cat([-halves[1], halves[0]], 1).add_(given) * hidden.cos()
        return hidden + kept, kept[1:]

    with torch.inference_mode():
        _, replay = Recording().run(step)
        for _ in range(2):
            given.normal_()
            torch.testing.assert_close(replay(), step(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * float(x[0]),
        lambda x: x + torch.from_numpy(x.numpy() + 1),
        lambda x: x[x >= 0],
        lambda x: torch.where(x >= 0),
    ],
)
def test_a_step_that_reads_its_values_in_python_cannot_be_replayed(step):
    given = torch.ones(3)
    assert Recording().run(lambda: step(given))[1] is None


def test_without_a_compiler_torch_multiplies(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(library, "library", library.library.__wrapped__)
    weight, rows = torch.randn(8, 8).bfloat16().float(), torch.randn(2, 8)
    product = pack(weight) or (lambda rows, _: rows @ weight.T)
    assert not isinstance(product, operations.PackedWeight)
    assert_rounds_to(product(rows, None), rows.double() @ weight.double().T)
