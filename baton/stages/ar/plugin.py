"""vLLM's entry points. vLLM calls them in every process; they stand aside unless Baton started that process."""

import logging
import multiprocessing
import os
import threading
from importlib import import_module
from pathlib import Path

from baton.processes import ENGINE_DEVICE, collect_rarely, die_with_parent, hide_gpu_packages, keep_imports

FAILURE_FILE = "BATON_ENGINE_FAILURE_FILE"


def platform() -> str | None:
    if ENGINE_DEVICE in os.environ:
        collect_rarely()  # the earliest that Baton's code runs in an engine's process
    if os.environ.get(ENGINE_DEVICE) != "cpu":
        return None
    hide_gpu_packages()
    return "baton.vllm_cpu.platform.TorchCpuPlatform"


def register() -> None:
    if ENGINE_DEVICE not in os.environ:
        return
    from tqdm import tqdm
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.transformers_utils.config import register_config_parser

    from baton.models.registry import families
    from baton.stages.ar.engine.backends import rule_out_what_cannot_be_built
    from baton.stages.ar.engine.config_parser import CONFIG_FORMAT, FamilyConfigParser
    from baton.stages.ar.engine.loader import LOAD_FORMAT, Loader

    tqdm.set_lock(threading.RLock())  # its own is a file in /dev/shm, which a killed engine would leave there
    register_model_loader(LOAD_FORMAT)(Loader)
    import_module("baton.models.ar.quantisation")
    if os.environ[ENGINE_DEVICE] == "cuda":
        rule_out_what_cannot_be_built()
    register_config_parser(CONFIG_FORMAT)(FamilyConfigParser)
    for family in families():
        for architecture, path in family.engine_classes.items():
            ModelRegistry.register_model(architecture, path)
        for module in family.engine_modules:
            import_module(module)
    if FAILURE_FILE in os.environ and (parent := multiprocessing.parent_process()):
        # An orphaned engine would keep its GPU, and could write into pages that have been given to another job.
        die_with_parent()
        keep_imports()
        if not parent.is_alive():
            os._exit(1)
        logging.getLogger("vllm").addHandler(_FirstFailure(logging.ERROR))


class _FirstFailure(logging.Handler):
    """Keeps the cause of an engine process's failure, of which vLLM tells the parent only that there was one."""

    def emit(self, record: logging.LogRecord) -> None:
        file = Path(os.environ[FAILURE_FILE])
        if record.exc_info and record.exc_info[1] and not file.exists():
            file.write_text(str(record.exc_info[1]) or repr(record.exc_info[1]))
