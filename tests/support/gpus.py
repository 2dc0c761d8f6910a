"""NVML's answers for a GPU that is not there."""

from types import SimpleNamespace

from baton.placement.machine import CARDS

COMMON_CARDS = ("a100", "l40s", "rtx4090", "h100", "b200")


def mock_nvml(patch, nvml, card, cuda=13000):
    """`nvml` is the module: Baton's, or the copy inside vLLM."""
    memory = CARDS[card].mebibytes << 20
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": "handle",
        "nvmlDeviceGetName": f"NVIDIA {card.upper()}",
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=memory, free=memory - (400 << 20)),
        "nvmlDeviceGetCudaComputeCapability": CARDS[card].capability,
        "nvmlSystemGetCudaDriverVersion_v2": cuda,
    }
    for name, answer in answers.items():
        patch.setattr(nvml, name, lambda *_, answer=answer: answer)
    patch.setenv("CUDA_VISIBLE_DEVICES", "0")
