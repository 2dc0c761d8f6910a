"""The vLLM connector: when a request that carries a `Write` has been prefilled, its blocks go to the destination.

A request's blocks are held from the end of its prefill to the end of its own write, and wait for nothing else: not
for the consumer, and not for the other contexts of its export. So holds cannot deadlock, and need no lease.
"""

import queue
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from torch import Tensor
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, KVConnectorRole
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from baton.kv_transfer.layout import PagedCache
from baton.kv_transfer.messages import RefusedTransfer, TransferError, Write
from baton.kv_transfer.reports import Ended, Held, Reporter, Skipped
from baton.kv_transfer.sender import Sender

PREFILLED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def transfer_config(report_address: str, layers: str) -> KVTransferConfig:
    """vLLM's configuration for this connector. A write sends the cache layers whose names begin with `layers`."""
    return KVTransferConfig(
        kv_connector=WriteConnector.__name__,
        kv_connector_module_path=__name__,
        kv_role="kv_producer",
        kv_connector_extra_config={"report_address": report_address, "layers": layers},
    )


def write_arguments(write: Write) -> dict[str, Any]:
    """The `extra_args` of an engine request that is to end in `write`."""
    return {"kv_transfer_params": {"write": msgspec.msgpack.encode(write)}}


@dataclass(frozen=True)
class Hold:
    """A prefilled request's blocks, which the scheduler keeps until their write has ended."""

    request_id: str
    blocks: list[int]
    write: Write


@dataclass(frozen=True)
class NewHolds(KVConnectorMetadata):
    holds: list[Hold]


class WriteConnector(KVConnectorBase_V1):
    """Holds blocks in the scheduler, and sends them from the workers. vLLM makes one instance for each of those."""

    def __init__(self, config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(config, role, kv_cache_config)
        self._config, self._cache_config = config, kv_cache_config
        self._reporter = Reporter(config.kv_transfer_config.kv_connector_extra_config["report_address"])
        self._held: dict[str, int] = {}
        self._new: list[Hold] = []
        self._ended: queue.SimpleQueue[str] = queue.SimpleQueue()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        """Asks for a cache that CUDA IPC and RDMA can reach, which vLLM does not allocate by default."""
        if kv_transfer_config.kv_buffer_device == "cpu":
            return KVCacheAccess.IN_PROCESS
        return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str:
        """Asks for the layout in which adjacent blocks merge into one piece. vLLM may choose another, and any works."""
        return "LBNHC"

    # In the scheduler.

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        encoded = (request.kv_transfer_params or {}).get("write")
        if encoded is None:
            return False, None
        write = msgspec.msgpack.decode(encoded, type=Write)
        if request.status not in PREFILLED:
            self._reporter.send(Skipped(write.id))
            return False, {"held": False}
        self._new.append(Hold(request.request_id, block_ids, write))
        self._held[request.request_id] = len(block_ids)
        self._reporter.send(Held(sum(self._held.values())))
        return True, {"held": True}

    def build_connector_meta(self, scheduler_output: Any) -> NewHolds:
        holds, self._new = self._new, []
        return NewHolds(holds)

    def update_connector_output(self, output: KVConnectorOutput) -> None:
        for request_id in output.finished_sending or ():
            del self._held[request_id]
            self._reporter.send(Held(sum(self._held.values())))

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        prefix = self._config.kv_transfer_config.kv_connector_extra_config["layers"]
        names = sorted(kv_caches, key=extract_layer_index)
        self._layers = [kv_caches[name] for name in names if name.startswith(prefix)]

    def on_kv_cache_ready(self) -> None:
        """Starts this worker's sender. Only now does a cache that grows after warm-up have all its memory."""
        workers = self._config.parallel_config.tensor_parallel_size
        shards = min(workers, self._config.model_config.get_total_num_kv_heads())
        shard, copy = divmod(get_tensor_model_parallel_rank(), workers // shards)
        block_size = self._cache_config.kv_cache_groups[0].block_size
        blocks = self._config.cache_config.num_gpu_blocks or self._cache_config.num_blocks
        layers = [layer[: blocks * block_size // layer.shape[2]] for layer in self._layers]
        self._cache = PagedCache(layers, block_size, shard, shards)
        # With more workers than heads, several hold the same shard. The first sends it.
        self._sender = Sender(self._cache) if copy == 0 else None

    def bind_connector_metadata(self, metadata: NewHolds) -> None:
        """Starts the new writes. vLLM calls this before a step's forward pass, so they run beside it."""
        super().bind_connector_metadata(metadata)
        for hold in metadata.holds:
            if self._sender:
                self._sender.send(hold.blocks, hold.write, partial(self._end, hold))
            else:
                self._end(hold, None)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], None]:
        return {self._ended.get() for _ in range(self._ended.qsize())}, None

    def _end(self, hold: Hold, error: TransferError | None) -> None:
        self._ended.put(hold.request_id)
        reason, is_refusal = str(error) if error else None, isinstance(error, RefusedTransfer)
        self._reporter.send(Ended(hold.write.id, self._cache.arrangement, reason, is_refusal))

    def _unused(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: this connector loads nothing, and saves whole requests rather than layers."""

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _unused
