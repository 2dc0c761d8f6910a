"""Every use of a private name of vLLM's. A test looks each one up, so that an upgrade which drops one fails plainly.

This module does not import vLLM, since the platform plug-in loads it while vLLM is still being imported.
"""

import time
from typing import Any

from torch import Tensor

# The Triton kernels that a CPU does not interpret, each with the function in `baton.vllm_cpu` that replaces it.
REPLACED_KERNELS = {
    "vllm.v1.worker.gpu.buffer_utils._apply_write_kernel": "batch_kernels:apply_write",
    "vllm.v1.worker.gpu.input_batch._prepare_prefill_inputs_kernel": "batch_kernels:prepare_prefill_inputs",
    "vllm.v1.worker.gpu.input_batch._prepare_pos_seq_lens_kernel": "batch_kernels:prepare_positions",
    "vllm.v1.worker.gpu.mm.rope._prepare_rope_positions_kernel": "batch_kernels:prepare_rope_positions",
    "vllm.v1.worker.gpu.input_batch._combine_sampled_and_draft_tokens_kernel": "batch_kernels:feed_sampled_tokens",
    "vllm.v1.worker.gpu.input_batch._get_num_sampled_and_rejected_kernel": "batch_kernels:count_sampled",
    "vllm.v1.worker.gpu.input_batch._post_update_kernel": "batch_kernels:record_sampled_tokens",
    "vllm.v1.worker.gpu.block_table._gather_block_tables_kernel": "batch_kernels:gather_block_tables",
    "vllm.v1.worker.gpu.block_table._compute_slot_mappings_kernel": "batch_kernels:compute_slots",
    "vllm.v1.worker.gpu.sample.gumbel._temperature_kernel": "sampling_kernels:apply_temperature",
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel": "sampling_kernels:sample",
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_combine_kernel": "sampling_kernels:pick_winner",
    "vllm.v1.worker.gpu.sample.min_p._min_p_kernel": "sampling_kernels:apply_min_p",
    "vllm.v1.worker.gpu.sample.penalties._penalties_kernel": "sampling_kernels:apply_penalties",
    "vllm.v1.worker.gpu.sample.logprob._topk_log_softmax_kernel": "sampling_kernels:token_logprobs",
    "vllm.v1.worker.gpu.sample.logprob._fill_logprob_token_ids_kernel": "sampling_kernels:list_scored_tokens",
    "vllm.v1.worker.gpu.sample.logprob._ranks_kernel": "sampling_kernels:token_ranks",
    "vllm.v1.worker.gpu.metrics.logits._num_nans_kernel": "sampling_kernels:count_nans",
    "vllm.v1.worker.gpu.structured_outputs._apply_grammar_bitmask_kernel": "sampling_kernels:apply_grammar",
    "vllm.v1.sample.ops.topk_topp_triton._topk_topp_kernel": "sampling_kernels:keep_top",
    "vllm.v1.worker.mamba_utils.preprocess_mamba_align_fused_kernel": "state_kernels:advance_columns",
    "vllm.v1.worker.mamba_utils.precopy_mamba_align_fused_kernel": "state_kernels:copy_moved_states",
    "vllm.v1.worker.mamba_utils.postprocess_mamba_fused_kernel": "state_kernels:nothing_was_rejected",
    "vllm.v1.worker.gpu.model_states.mamba_hybrid._scatter_num_accepted_kernel": "state_kernels:nothing_was_rejected",
}


def refuse_raw_media(*args: Any, **kwargs: Any) -> Any:
    raise ValueError("This model takes prompts that its family has built, not raw media")


class WithoutRawMedia:
    """Fills the abstract methods of vLLM's multimodal processor, for a model whose family builds its prompts."""

    _get_mm_fields_config = _get_prompt_updates = refuse_raw_media


def constrain_to_tools(chat: Any, request: Any) -> None:
    """Adds the grammar of its tool calls to a request that `OpenAIServingChat` does not render itself."""
    chat._make_parser(request, chat.renderer.tokenizer, {}).adjust_request(request)


def template_variables(chat: Any, request: Any) -> dict[str, Any]:
    """The variables that `OpenAIServingChat` would give the chat template for this request."""
    return chat._effective_chat_template_kwargs(request)


def preempt(scheduler: Any, request: Any) -> None:
    """Puts a running request back in the queue between two steps, as vLLM does when it resets its cache."""
    scheduler.running.remove(request)
    scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)


def count_visual_tokens(info: Any, size: Any, slices: int, downsample_mode: str | None) -> Any:
    """How MiniCPM-V slices a picture: the grid's rows and columns, the overview's tokens, and a slice's tokens."""
    return info._compute_visual_tokens(size, slices, downsample_mode)


def project_output(delta_net: Any, outputs: Tensor, gate: Tensor) -> Tensor:
    """The gated norm and the last projection of a gated delta net."""
    return delta_net._output_projection(outputs, gate)
