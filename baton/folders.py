"""Temporary folders that no other user of the machine can look into."""

import errno
import os
import shutil
import stat
import tempfile
from pathlib import Path

from baton.errors import StartError

LONGEST_TEMP_FOLDER = 20  # Ray's sockets lie deep inside it, and a socket's path has at most 107 bytes
LEAST_FREE_BYTES = 32 << 20  # for Ray's logs and sockets, and the outlines of checkpoints


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """A new temporary folder, for one run of a command."""
    if (free := shutil.disk_usage(short_temp_folder()).free) < LEAST_FREE_BYTES:
        raise StartError(
            f"The temporary folder {short_temp_folder()} is full: it has {free >> 20} MB free, and a start needs "
            f"{LEAST_FREE_BYTES >> 20}. Make room there, or set TMPDIR to another folder"
        )
    return tempfile.TemporaryDirectory(prefix="baton", dir=short_temp_folder(), ignore_cleanup_errors=True)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def private_folder(parent: str | None = None) -> Path:
    """The folder that all of this user's processes share, by default in the temporary folder."""
    folder = Path(parent or tempfile.gettempdir(), f"baton-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise StartError(f"{folder} is open to another user. Remove it, or set TMPDIR to a folder of your own")
    return folder


def short_temp_folder() -> str:
    """The temporary folder, or /tmp if its path is too long for Ray."""
    return tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_TEMP_FOLDER else "/tmp"


def cache_folder() -> Path:
    """The folder for compiled code, which is kept from one start to the next."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton")
