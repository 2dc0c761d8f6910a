"""A block of memory that several processes map, on the host or on a GPU.

Either kind is named by a file descriptor, and lasts until the last descriptor and the last mapping have gone, whichever
process made it. A mapping lasts as long as its process.
"""

import mmap
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class HostBlock:
    """A block of host memory. It is a memfd, since a container's /dev/shm is small."""

    def __init__(self, size: int, descriptor: int | None) -> None:
        """Maps the block of `descriptor`, or a new one if that is None."""
        if descriptor is None:
            descriptor = os.memfd_create("baton-weights")
            os.ftruncate(descriptor, size)
        self.descriptor, self._memory = descriptor, mmap.mmap(descriptor, size)

    def bytes_at(self, offset: int, count: int) -> Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=count, offset=offset)


class GpuBlock:
    """A block from CUDA's virtual memory management. Memory of its older IPC would go with its first process."""

    def __init__(self, size: int, descriptor: int | None) -> None:
        """Maps the block of `descriptor`, or a new one if that is None, on the current GPU."""
        from cuda.bindings import driver

        torch.zeros(1, device="cuda")  # gives this thread a context
        shareable = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        kind.type, kind.requestedHandleTypes = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, shareable
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (kind.location, access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = torch.cuda.current_device()
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size += -size % _result(driver.cuMemGetAllocationGranularity(kind, least))
        if descriptor is None:
            handle = _result(driver.cuMemCreate(size, kind, 0))
            descriptor = int(_result(driver.cuMemExportToShareableHandle(handle, shareable, 0)))
        else:
            handle = _result(driver.cuMemImportFromShareableHandle(descriptor, shareable))
        address = _result(driver.cuMemAddressReserve(size, 0, 0, 0))
        _result(driver.cuMemMap(address, size, 0, handle, 0))
        _result(driver.cuMemSetAccess(address, size, [access], 1))
        self.descriptor, self._address = descriptor, int(address)

    def bytes_at(self, offset: int, count: int) -> Tensor:
        return torch.as_tensor(_GpuBytes(self._address + offset, count), device="cuda")


@dataclass(frozen=True)
class _GpuBytes:
    address: int
    count: int

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.count,), "typestr": "|u1", "data": (self.address, False), "version": 3}


def _result(answer: tuple[Any, ...]) -> Any:
    """The value of a call to CUDA's driver, which answers with its status first."""
    status, *values = answer
    if status != 0:
        raise RuntimeError(f"Weights could not be shared on the GPU: {status.name}")
    return values[0] if values else None


def open_block(device: torch.device, size: int, descriptor: int | None) -> HostBlock | GpuBlock:
    return (GpuBlock if device.type == "cuda" else HostBlock)(size, descriptor)
