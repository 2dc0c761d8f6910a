"""Records the kernels that a function calls, and calls them again without its Python: a CUDA graph for a CPU."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from baton.kernels.native.library import for_c, recorder

MOST_MADE_BYTES = 256 << 20  # a run that makes more spends its time on products, and would gain nothing
ALLOCATIONS = {"empty", "empty_like", "new_empty"}
# torch's operations whose shapes follow from their inputs' shapes, and which tell Python nothing of their values.
# The first kind can write straight to the recorded result.
WITH_OUT = {"add", "sub", "mul", "div", "neg", "cat", "cos", "sin", "tanh", "pow", "rsqrt", "addcmul", "gather"}
REPEATABLE = {
    *("embedding", "linear", "matmul", "_linear_pointwise", "linear_dynamic_fp16", "mean", "gelu", "silu"),
    *("add_", "mul_", "copy_", "clone", "contiguous", "flatten", "reshape", "to", "roll", "stack", "arange"),
    *("scaled_dot_product_attention", "softmax", "sum", "cumsum", "argsort", "lt", "ge", "isfinite", "masked_fill"),
    *("where", "index", "layer_norm"),
}


class Step(NamedTuple):
    function: Callable[..., object]
    arguments: Sequence[Any]
    out: Tensor | None = None  # where an operation of torch's writes; a kernel has that among its arguments


class Recording(TorchDispatchMode):
    """Notes the steps of one run of a function."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Step] = []
        self._made: dict[int, UntypedStorage] = {}  # by address; they are kept, so that no address comes twice
        self._made_bytes = 0
        self._is_complete = True  # or else the run did something that a replay could not

    def run(self, function: Callable[[], Any]) -> tuple[Any, "Replay | None"]:
        """Calls the function, and returns its result, and its replay if there can be one."""
        token = recorder.set(lambda kernel, arguments: self._add(Step(kernel, arguments)))
        try:
            with self:
                result = function()
        finally:
            recorder.reset(token)
        return result, Replay(self._steps, result, self._made) if self._is_complete else None

    def _add(self, step: Step) -> None:
        if self._is_complete:
            self._steps.append(step)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, operation.overloadpacket.__name__
        result = operation(*arguments, **options)
        is_new = not {*map(_address, _tensors(result))} & {*map(_address, _tensors(arguments))}
        if not self._is_complete or (operation.is_view and not is_new and name != "lift_fresh"):
            return result
        if (
            _is_search(name, arguments)
            or name not in ALLOCATIONS | WITH_OUT | REPEATABLE
            or any(True for _ in _tensors([*options.values()]))
        ):
            self._is_complete = False
            return result
        if name in WITH_OUT:
            self._add(Step(partial(getattr(torch, name), **options), arguments, result))
        elif name in REPEATABLE:
            self._add(Step(partial(_run_and_copy, partial(operation, **options)), arguments, result))
        if is_new:
            self._made[_address(result)] = result.untyped_storage()
            self._made_bytes += result.nbytes
            self._is_complete = self._made_bytes < MOST_MADE_BYTES
        return result


class Replay:
    """Repeats recorded steps. It reads what they read, where it lay, and each call overwrites the last one's result."""

    def __init__(self, steps: Sequence[Step], result: Any, made: Mapping[int, UntypedStorage]) -> None:
        homes = _share_memory([*steps, result], made)
        self._result = _moved(result, homes)
        self._steps = [Step(*_moved(tuple(step), homes)) for step in steps]  # they keep the memory that C points to
        self._calls = [
            partial(function, *map(for_c, arguments)) if out is None else partial(function, *arguments, out=out)
            for function, arguments, out in self._steps
        ]

    def __call__(self) -> Any:
        for call in self._calls:
            call()
        return self._result


def _is_search(name: str, arguments: Sequence[Any]) -> bool:
    """Whether the shape of an operation's result depends on the values of its arguments."""
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(arguments[1]))
    return name == "where" and len(arguments) == 1


def _share_memory(steps: Sequence[Any], made: Mapping[int, UntypedStorage]) -> dict[int, UntypedStorage]:
    """New memory for each tensor that was made. It passes to another after its last use, and so stays in the cache."""
    uses = [{*map(_address, _tensors(step))} & made.keys() for step in steps]
    last_uses = {address: index for index, used in enumerate(uses) for address in used}
    homes: dict[int, UntypedStorage] = {}
    free = defaultdict[int, list[UntypedStorage]](list)  # by size
    for index, used in enumerate(uses):
        for address in [one for one in used if one not in homes]:
            size = made[address].nbytes()
            homes[address] = free[size].pop() if free[size] else UntypedStorage(size)
        for address in used:
            if last_uses[address] == index:
                free[homes[address].nbytes()].append(homes[address])
    return homes


def _moved(value: Any, homes: Mapping[int, UntypedStorage]) -> Any:
    """A value whose tensors are views of their new memory, if they have any."""
    if isinstance(value, list | tuple):
        return tuple(_moved(one, homes) for one in value)
    if isinstance(value, Tensor) and (home := homes.get(_address(value))) is not None:
        return value.new_empty(0).set_(home, value.storage_offset(), value.shape, value.stride())
    return value


def _run_and_copy(operation: Callable[..., Tensor], *arguments: Any, out: Tensor) -> None:
    out.copy_(operation(*arguments))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for one in value:
            yield from _tensors(one)


def _address(tensor: Tensor) -> int:
    """Where a tensor's memory begins. One that oneDNN has packed shows none, and stands for itself."""
    return id(tensor) if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()
