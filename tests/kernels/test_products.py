"""Matrix products on weights that are packed, or in 8 bits."""

import pytest
import torch

from baton.kernels import quantisation
from baton.kernels.packed_linear import pack
from baton.kernels.quantisation import FP8, INT8, aligned, quantise, quantised_linear
from baton.models.nn.linear import Linear


@pytest.mark.parametrize("scale", [1e-7, 0.02, 1e6], ids=["too small for 16 bits", "usual", "too large"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_packing_changes_a_product_by_no_more_than_rounding(stored, scale):
    torch.manual_seed(0)
    weight, rows, bias = (
        (scale * torch.randn(300, 64)).to(stored).float(),
        torch.randn(2, 3, 64),
        scale * torch.randn(300),
    )
    product = pack(weight) or (lambda rows, bias: rows @ weight.T + bias)
    exact = rows.double() @ weight.double().T + bias
    assert (product(rows, bias) - exact).norm() < 1e-6 * exact.norm()


def test_a_wide_weight_is_multiplied_in_parts_to_the_same_result():
    torch.manual_seed(0)
    weight, rows, bias = torch.randn(25000, 8).half().float(), torch.randn(2, 3, 8), torch.randn(25000)
    product = pack(weight) or (lambda rows, bias: rows @ weight.T + bias)
    torch.testing.assert_close(product(rows, bias), rows @ weight.T + bias)


@pytest.mark.parametrize(("stored", "error"), [(FP8, 2**-4), (INT8, 2**-6)])  # fp8 has three bits of mantissa
def test_stacked_projections_are_quantised_as_they_load_each_row_at_its_own_scale(stored, error):
    torch.manual_seed(0)
    with torch.device("meta"):
        (layer := Linear(60, 44)).quantise(stored)
    slots = layer.to_empty(device="cpu").requires_grad_(False).slots(["large", "small"], [32, 12])
    given = {name: torch.randn(slot.shape) * (1e3 if "large" in name else 1e-3) for name, slot in slots.items()}
    for name, slot in slots.items():
        slot.fill(given[name])
    layer.pack_weight()
    rows = torch.randn(5, 60)
    assert layer.weight.element_size() == 1
    for name, product in zip(("large", "small"), layer(rows).split([32, 12], 1), strict=True):
        exact = rows @ given[f"{name}.weight"].T + given[f"{name}.bias"]
        assert (product - exact).norm() < error * exact.norm()


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_has_the_same_int8_product_alone_and_among_any_others(monkeypatch, dtype, is_native):
    monkeypatch.setattr(quantisation, "multiplies_in", lambda *_: is_native)
    torch.manual_seed(0)
    weight, rows = torch.randn(44, 60), (torch.randn(600, 60) * torch.logspace(-3, 3, 600)[:, None]).to(dtype)
    rows[1], rows[2, 0] = 0, torch.inf
    product, exact = quantised_linear(rows, *quantise(weight, INT8)).float(), rows.float() @ weight.T
    assert ((product - exact).norm(dim=1) < 2**-5 * exact.norm(dim=1))[3:].all()
    assert not product[1].any()
    assert not product[2].isfinite().any()
    if is_native:
        assert torch.equal(quantised_linear(rows[599:], *quantise(weight, INT8))[0], product[599].to(dtype))


def test_a_weight_that_is_padded_for_a_gpu_gives_the_same_product():
    torch.manual_seed(0)
    rows, (values, scales) = torch.randn(2, 3, 60), quantise(torch.randn(44, 60), FP8)
    assert aligned(values).shape == (48, 64)
    assert torch.equal(quantised_linear(rows, aligned(values), scales), quantised_linear(rows, values, scales))
