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

from baton.errors import StartError
from baton.processes import die_with_parent
from baton.stages.runtime.environment import ENGINE_ON_LOOPBACK, QUIET, environment
from baton.stages.runtime.spec import ReplicaSpec


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each would stop the start
    doubts: list[str] = field(default_factory=list)  # what could not be checked


def inspect(specs: Sequence[ReplicaSpec]) -> Findings:
    """Looks for what would keep the stages of one model from loading."""
    checkpoint = specs[0].open_family().checkpoint
    if not checkpoint.headers:
        has_pickles = any(checkpoint.folder.glob("*.bin")) or any(checkpoint.folder.glob("*.pt"))
        if has_pickles or not any(spec.kind.inspector for spec in specs):
            return Findings(doubts=["The weights are not in safetensors files, so they were not looked into"])
        return Findings([f"The checkpoint has no weights: there is no safetensors file in {checkpoint.folder}"])
    on_cpu = [
        replace(spec, device="cpu", dtype="bfloat16", threads=1, quantization=None, memory_options={}) for spec in specs
    ]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "exchange")
        file.write_bytes(pickle.dumps(on_cpu))
        command = [sys.executable, "-c", f"import {__name__} as module; module.main({str(file)!r})"]
        variables = {**os.environ, **environment(on_cpu[0]), **QUIET, **ENGINE_ON_LOOPBACK}
        child = subprocess.run(command, env=variables, capture_output=True, text=True, preexec_fn=die_with_parent)
        if child.returncode:
            return Findings(doubts=[f"The tensors could not be checked: {child.stderr.strip()[-300:]}"])
        return pickle.loads(file.read_bytes())


def main(file: str) -> None:
    """Reads the specs from a file, and writes the findings in their place."""
    findings = Findings()
    for spec in pickle.loads(Path(file).read_bytes()):
        try:
            problems = resolve_name(spec.kind.inspector)(spec) if spec.kind.inspector else []
            findings.problems += [f"{spec.stage}: {problem}" for problem in problems]
        except StartError as error:
            findings.problems.append(f"{spec.stage}: {error}")
        except Exception as error:  # such as a layer that only a GPU can build
            reason = " ".join(str(error).split())
            findings.doubts.append(f"{spec.stage}: its tensors could not be checked: {reason[:300]}")
    Path(file).write_bytes(pickle.dumps(findings))


def network_problems(spec: ReplicaSpec) -> list[str]:
    """The inspector of any kind whose attribute names a `Network`."""
    family = spec.open_family()
    return spec.import_class(family).outline(family.checkpoint).weight_table().problems(family.checkpoint.shapes)
