"""Bad surroundings and faulty models for a server."""

import json
import shutil
import subprocess
from pathlib import Path

FAULTS = Path(__file__).parent / "faults"
FEW_FILES = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
SMALL_DISK = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=$0 none /mnt && exec env TMPDIR=/mnt "$@"']


def with_small_disk(size):
    """A wrapper under which /mnt is the temporary folder and has this size, or none if that is not allowed."""
    wrapper = [*SMALL_DISK, size]
    return wrapper if shutil.which("unshare") and not subprocess.run([*wrapper, "true"]).returncode else []


def fragile_checkpoint(folder, **more):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "fragile", **more}))
    return str(folder)
