"""The private names of Ray and vLLM that Baton uses are still there, and are used in one module for each."""

import ast
import inspect
from pathlib import Path
from pkgutil import resolve_name

import pytest

import baton
from baton.vllm_private import REPLACED_KERNELS

# Each name, with the first parameters that Baton passes to it.
RAY = {
    "ray._private.state:actors": ["actor_id"],
    "ray.experimental.internal_kv:_internal_kv_put": ["key", "value"],
    "ray.experimental.internal_kv:_internal_kv_del": ["key"],
    "ray.experimental.internal_kv:_internal_kv_list": ["prefix"],
    "ray.serve.context:_get_global_client": [],
    "ray.serve.handle:DeploymentBroadcastResponse._fetch_replica_results_async": ["self"],
    "ray.serve.request_router:RequestRouter._probe_queue_lens": ["self", "replicas", "backoff_index"],
    "ray.serve.request_router:RequestRouter._choose_replica_for_request": ["self", "pending_request"],
}
CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"
DELTA_NET = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"
VLLM = {
    f"{CHAT}._make_parser": ["self", "request", "tokenizer"],
    f"{CHAT}._effective_chat_template_kwargs": ["self", "request"],
    "vllm.v1.core.sched.scheduler:Scheduler._preempt_request": ["self", "request", "timestamp", "drop_stale_output"],
    f"{DELTA_NET}._output_projection": ["self"],
    "vllm.multimodal.processing:BaseMultiModalProcessor._get_mm_fields_config": ["self"],
    "vllm.multimodal.processing:BaseMultiModalProcessor._get_prompt_updates": ["self"],
    "vllm.model_executor.models.minicpmv4_6:MiniCPMV4_6ProcessingInfo._compute_visual_tokens": ["self", "image_size"],
}
PACKAGE = Path(baton.__file__).parent


def look_up(name):
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"This release has no {name}. Replace its use in ray_private.py or vllm_private.py", pytrace=False)


@pytest.mark.parametrize(("name", "parameters"), (RAY | VLLM).items())
def test_a_private_function_is_there_with_its_parameters(name, parameters):
    assert list(inspect.signature(look_up(name)).parameters)[: len(parameters)] == parameters


@pytest.mark.parametrize(("kernel", "ours"), REPLACED_KERNELS.items())
def test_a_replaced_kernel_and_its_replacement_are_there(kernel, ours):
    assert look_up(kernel) is not None
    assert callable(resolve_name(f"baton.vllm_cpu.{ours}"))


def test_ray_still_takes_a_temporary_folder_and_marks_its_head():
    from baton.rpc.ray_private import HEAD_RESOURCE

    assert '"_temp_dir"' in inspect.getsource(look_up("ray:init"))
    assert look_up("ray._common.constants:HEAD_NODE_RESOURCE_NAME") == HEAD_RESOURCE


def foreign_private_names(file):
    """The private names that a file imports from Ray or vLLM, or reads from an object without defining them."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    # torch's operators, `os._exit` and a named tuple's `_replace` are neither Ray's nor vLLM's.
    used = {node.attr for node in attributes if not ast.unparse(node).startswith(("torch.", "aten.", "os."))}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("ray", "vllm"):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return {name for name in used - own - {"_replace"} if name.startswith("_") and not name.startswith("__")}


def test_only_those_two_modules_use_private_names_and_each_is_listed_here():
    found = {file.name: names for file in PACKAGE.rglob("*.py") if (names := foreign_private_names(file))}
    assert found.keys() == {"ray_private.py", "vllm_private.py"}
    for module, listed in (("ray_private.py", RAY), ("vllm_private.py", VLLM)):
        assert all(any(name in one for one in listed) for name in found[module])
