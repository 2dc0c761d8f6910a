"""The servers that Baton's chat is measured against."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import torch
from safetensors.torch import load_file

from baton.bench.server import client_of
from baton.errors import StartError
from baton.launch.process import START_SECONDS
from baton.processes import die_with_parent
from baton.stages.runtime.environment import QUIET

TRANSFORMERS_MODES = (
    (),
    ("--compile",),
    ("--continuous-batching", "--cb-num-blocks", "256", "--cb-block-size", "32", "--cb-max-batch-tokens", "1024"),
)
LLAMA_TYPES = (torch.float16, torch.bfloat16)  # 16 bits a weight, as ours; which is faster depends on the CPU
STREAMS, CONTEXT = 16, 256


@contextmanager
def transformers_server(folder: Path, device: str, dtype: str, mode: Sequence[str]) -> Iterator[httpx.Client]:
    """Runs `transformers serve` with the flags of one of TRANSFORMERS_MODES, and yields a client of it."""
    program = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder)]
    with _server([*program, "--device", device, "--dtype", dtype, *mode]) as client:
        yield client


def has_llama() -> bool:
    """Whether llama.cpp's server is installed, with the package that writes its files."""
    return bool(shutil.which("llama-server") and find_spec("gguf"))


@contextmanager
def llama_server(folder: Path, dtype: torch.dtype) -> Iterator[httpx.Client]:
    """Runs llama.cpp's server on the checkpoint, converted to GGUF in `dtype`, and yields a client of it."""
    if not has_llama():
        raise StartError(
            "The llama rows need llama.cpp's llama-server on the PATH (`make llama`), and the Python package gguf"
        )
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        _write_gguf(folder, file, dtype)
        threads = len(os.sched_getaffinity(0))
        options = ["--parallel", str(STREAMS), "--ctx-size", str(STREAMS * CONTEXT), "--offline"]
        with _server(["llama-server", "--model", str(file), "--threads", str(threads), *options]) as client:
            yield client


@contextmanager
def _server(command: Sequence[str]) -> Iterator[httpx.Client]:
    """Runs a server on a free loopback port, and yields a client of it once it is up."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log, client_of(f"http://127.0.0.1:{port}") as client:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=log,
            env=os.environ | QUIET | {"HF_HUB_OFFLINE": "1"},
            preexec_fn=die_with_parent,
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_up(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise StartError(f"A baseline server did not start: {log.read()[-600:]}")
                time.sleep(0.5)
            yield client
        finally:
            process.kill()
            process.wait()


def _is_up(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def _write_gguf(folder: Path, file: Path, dtype: torch.dtype) -> None:
    """Converts a checkpoint of SmolLM2 to llama.cpp's format. It knows no other model."""
    import gguf

    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(file, "llama")
    layers = config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's rope pairs neighbouring channels
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        stored = tensor.to(dtype) if tensor.ndim == 2 else tensor.float()
        own_name = str(names.get_name(name, try_suffixes=(".weight",)))
        if stored.dtype == torch.bfloat16:  # which numpy lacks
            writer.add_tensor(own_name, stored.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(own_name, stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
