"""The process that keeps shared weights in memory while replicas come and go.

It holds only file descriptors, each of a block of memory that a replica has filled. It imports no torch and has no CUDA
context, so it is small and has little to die of.

A message is a block's name. With a descriptor it gives the block, and without one it asks for it. The answer is the
name again, with the block's descriptor if the holder has one.
"""

import os
import selectors
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from subprocess import DEVNULL

from baton.processes import HOLDER_NAME, set_process_name

LINGER_SECONDS = 60  # without any replica; long enough for a replacement to arrive
LONGEST_NAME = 256
CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def start_holder(listener: socket.socket) -> None:
    """Starts a holder on a listening socket. It is no child of the caller, with whom it would be ended."""
    command = [sys.executable, "-P", "-m", __name__, str(listener.fileno())]
    kept = [listener.fileno()]
    subprocess.run(command, stdout=DEVNULL, stderr=DEVNULL, pass_fds=kept, start_new_session=True, check=True)


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end runs as this user. A socket without a file has no permissions."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
    return CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def hold(listener: socket.socket, linger: float = LINGER_SECONDS) -> None:
    """Answers replicas' messages, and returns once nobody has been connected for `linger` seconds."""
    blocks: dict[bytes, int] = {}
    sockets = selectors.DefaultSelector()
    sockets.register(listener, selectors.EVENT_READ, listener)
    while ready := sockets.select(linger if len(sockets.get_map()) == 1 else None):
        for key, _ in ready:
            if key.data is listener:
                connection, _address = listener.accept()
                if is_own_user(connection):
                    sockets.register(connection, selectors.EVENT_READ, connection)
                else:
                    connection.close()
            elif not _answer(key.data, blocks):
                sockets.unregister(key.data)
                key.data.close()


def _answer(connection: socket.socket, blocks: dict[bytes, int]) -> bool:
    """Answers one message. False if the connection has ended."""
    with suppress(OSError):
        name, given, _, _ = socket.recv_fds(connection, LONGEST_NAME, 1)
        for descriptor in given:
            if blocks.setdefault(name, descriptor) != descriptor:
                os.close(descriptor)
        if name:
            socket.send_fds(connection, [name], [blocks[name]] if name in blocks else [])
            return True
    return False


if __name__ == "__main__" and os.fork() == 0:
    set_process_name(HOLDER_NAME)
    hold(socket.socket(fileno=int(sys.argv[1])))
