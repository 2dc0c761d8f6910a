"""How near the second stages come to the best rate at which this machine multiplies matrices. Needs torch alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name

import torch

from baton.bench.device import default_device, wait_for
from baton.bench.rows import Row, compare, seconds
from baton.kernels.packed_linear import with_onednn
from baton.models.registry import families

SIDES = {"cpu": (1024, 2048, 4096), "cuda": (4096, 8192, 16384)}


def steps() -> Mapping[str, str]:
    """The rows that measure one step, each with the "module:function" of its workload."""
    return {name: path for family in families() for name, path in family.workloads.steps.items()}


def in_int8() -> Mapping[str, str]:
    """The rows that measure one step in int8, each with the "module:function" of its workload."""
    return {name: path for family in families() for name, path in family.workloads.in_int8.items()}


def whole() -> Mapping[str, str]:
    """The rows that measure all of a stage's work on a request, each with the "module:function" of its workload."""
    return {name: path for family in families() for name, path in family.workloads.whole.items()}


def measure_compute(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    for name in names:
        yield _measure_int8(name) if name in in_int8() else _measure(name)
        torch.cuda.empty_cache()


@torch.inference_mode()
def _measure(name: str) -> Row:
    device, dtype = default_device()
    torch.backends.cudnn.allow_tf32 = False  # as in a replica
    work, flops = resolve_name({**steps(), **whole()}[name])(device, dtype)
    work()  # to warm up
    ours = partial(_rate, work, flops, device)
    best = partial(best_product_rate, device, dtype)
    if name in steps():
        return compare(name, "GFLOP/s", ours, best)
    return compare(name, "s", lambda: flops / 1e9 / ours(), lambda: flops / 1e9 / best())


@torch.inference_mode()
def _measure_int8(name: str) -> Row:
    """Times a step as a server with `quantization: int8` takes it, whose other numbers are bfloat16."""
    (device, dtype), workload = default_device(), resolve_name(in_int8()[name])
    both = workload(device, torch.bfloat16, "int8"), workload(device, dtype)
    ours, baseline = (partial(_rate, work, flops, device) for work, flops in both)
    return compare(name, "GFLOP/s", ours, baseline, warm=True)


def _rate(work: Callable[[], object], flops: float, device: torch.device) -> float:
    """The GFLOP/s of one run of `work`, until the device has finished it."""
    wait_for(device)
    return flops / 1e9 / (seconds(work) + seconds(partial(wait_for, device)))


def best_product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The GFLOP/s of `torch.mm` or of oneDNN's packed product: the best of three tries at each of three sizes."""
    rates = []
    for side in SIDES[device.type]:
        left, right, output = torch.randn(3, side, side, device=device, dtype=dtype)
        products: list[Callable[[], object]] = [partial(torch.mm, left, right.T, out=output)]
        if packed := with_onednn(right, side):
            products.append(partial(packed, left, None))
        rates += [_rate(product, 2 * side**3, device) for product in products for _ in range(3)]
    return max(rates)
