"""Replays a model's decode steps, as vLLM does on a GPU with CUDA graphs. Python takes most of a small one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.forward_context import get_forward_context

from baton.kernels.native.replay import Recording, Replay

MOST_REPLAYS = 64


class ReplayedForward:
    """Stands for a model's `forward`. It records one decode step for each set of buffers, which is each batch size."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._replays: dict[object, Replay | None] = {}  # the one that was used last comes last

    def __call__(self, **inputs: Any) -> Any:
        if not is_decode_step() or inputs.get("encoder_outputs"):  # a first step may have one token too
            return self._forward(**inputs)
        key = _buffers(inputs)
        if key in self._replays:
            self._replays[key] = replay = self._replays.pop(key)
            return replay() if replay else self._forward(**inputs)
        if len(self._replays) == MOST_REPLAYS:
            del self._replays[next(iter(self._replays))]
        result, self._replays[key] = Recording().run(lambda: self._forward(**inputs))
        return result


def is_decode_step() -> bool:
    """Whether every request of the step has one token."""
    batches = get_forward_context().attn_metadata
    return bool(batches) and getattr(next(iter(batches.values())), "is_decode_only", False)


def _buffers(inputs: dict[str, Any]) -> object:
    """The place of all that a step reads and that is not the model's own."""
    context = get_forward_context()
    tensors = [one for one in (*inputs.values(), *context.slot_mapping.values()) if isinstance(one, Tensor)]
    batches = {id(batch): batch for batch in context.attn_metadata.values()}.values()
    arrays = [array for batch in batches for array in (batch.blocks, batch.starts, batch.lengths)]
    return *(one.data_ptr() for one in tensors), *((array.ctypes.data, len(array)) for array in arrays)


def check_graph_inputs(state: Any, model: nn.Module, positional: Any, inputs: dict[str, Any]) -> None:
    """Raises if a decode step has inputs that a CUDA graph would silently ignore: any but its captured buffers."""
    if not is_decode_step():
        return
    tokens = inputs["positions"].shape[-1]
    captured = state.prepare_dummy_inputs(tokens, tokens)
    for name in (inputs.keys() | captured.keys()) - {"input_ids", "inputs_embeds", "intermediate_tensors"}:
        given, kept = inputs.get(name), captured.get(name)
        if name == "positions" and kept is None:
            continue
        if given is not kept and not (
            isinstance(given, Tensor) and isinstance(kept, Tensor) and given.data_ptr() == kept.data_ptr()
        ):
            raise RuntimeError(f"{name} is not the buffer of prepare_dummy_inputs, so a CUDA graph would not see it")
