"""Builds a model's stages without their memory, to compare their tensors with the checkpoint's.

That takes torch and vLLM, so `inspect` runs this file as a process of its own.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name

from baton.cluster.start import QUIET
from baton.errors import StartError
from baton.placement.devices import environment
from baton.processes import die_with_parent
from baton.stages.runtime.network import ENGINE_ON_LOOPBACK
from baton.stages.runtime.spec import ReplicaSpec


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each would stop the start
    doubts: list[str] = field(default_factory=list)  # what could not be checked


def inspect(specs: Sequence[ReplicaSpec]) -> Findings:
    specs = [
        replace(spec, device="cpu", dtype="bfloat16", threads=1, quantization=None, engine_memory={}) for spec in specs
    ]
    family = specs[0].open_family()
    if not family.checkpoint.headers:
        if not (
            family.synthesiser
            or any(family.checkpoint.folder.glob("*.bin"))
            or any(family.checkpoint.folder.glob("*.pt"))
        ):
            return Findings(
                [f"The checkpoint has no weights: there is no safetensors file in {family.checkpoint.folder}"]
            )
        return Findings(doubts=["The weights are not in safetensors files, so they were not looked into"])
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "exchange")
        file.write_bytes(pickle.dumps(specs))
        child = subprocess.run(
            [sys.executable, "-c", f"import {__name__} as module; module.main({str(file)!r})"],
            env={**os.environ, **environment(specs[0]), **QUIET, **ENGINE_ON_LOOPBACK},
            capture_output=True,
            text=True,
            preexec_fn=die_with_parent,
        )
        if child.returncode:
            return Findings(doubts=[f"The tensors could not be checked: {child.stderr.strip()[-300:]}"])
        return pickle.loads(file.read_bytes())


def main(file: str) -> None:
    findings = Findings()
    for spec in pickle.loads(Path(file).read_bytes()):
        try:
            findings.problems += [f"{spec.stage}: {problem}" for problem in problems_of(spec)]
        except StartError as error:
            findings.problems.append(f"{spec.stage}: {error}")
        except Exception as error:  # such as a layer that only a GPU can build
            findings.doubts.append(
                f"{spec.stage}: its tensors could not be checked: {' '.join(str(error).split())[:300]}"
            )
    Path(file).write_bytes(pickle.dumps(findings))


def problems_of(spec: ReplicaSpec) -> list[str]:
    family = spec.open_family()
    checkpoint = family.checkpoint
    if spec.stage != "ar":
        network = family.painter or family.vocoder
        return resolve_name(network).outline(checkpoint).weight_table().problems(checkpoint.shapes) if network else []
    outline = resolve_name("baton.stages.ar.engine.outline")
    resolve_name("baton.stages.ar.engine.arguments:check_engine_options")(spec, family)
    if "quantization_config" in checkpoint.config:
        raise ValueError("it is quantised")
    # The other options are about devices that are not there, and do not change what the checkpoint must have.
    kept = {name: value for name, value in spec.config.ar.engine.items() if name in outline.SHAPING_OPTIONS}
    ar = spec.config.ar.model_copy(update={"engine": kept})
    with outline.engine_model(replace(spec, config=spec.config.model_copy(update={"ar": ar}))) as model:
        if family.engine_classes:
            return model.weight_table().problems(checkpoint.shapes)
        return outline.loading_problems(model, checkpoint)
