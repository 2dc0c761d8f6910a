"""A process's connection to the holder of its model's weights."""

import os
import socket
import threading
import time
from contextlib import suppress

from baton.errors import StartError
from baton.stages.runtime.weights.holder import LONGEST_NAME, is_own_user, start_holder

RETRY_SECONDS = 0.05


class Lease:
    """Keeps a holder alive for as long as this process lives.

    If the holder dies, the first lease to notice starts another, and each gives it the blocks that it has. So the
    weights are read again only if the holder and all its borrowers die together.
    """

    def __init__(self, address: str) -> None:
        """`address` is the same for all the replicas that may share, and for no other."""
        self.address = address
        self._blocks: dict[str, int] = {}
        threading.Thread(target=self._keep_holder_alive, args=(self._connect(),), name="weights", daemon=True).start()

    def take(self, name: str) -> int | None:
        """The descriptor of a block, if the holder has it."""
        descriptor = self._exchange(name, [])
        if descriptor is not None:
            self._blocks[name] = descriptor
        return descriptor

    def give(self, name: str, descriptor: int) -> None:
        """Hands the holder a block that is completely filled."""
        self._blocks[name] = descriptor
        if (copy := self._exchange(name, [descriptor])) is not None:
            os.close(copy)

    def _keep_holder_alive(self, connection: socket.socket) -> None:
        while True:
            with connection, suppress(OSError):
                connection.recv(1)  # returns when the holder has died
            connection = self._connect()
            for name, descriptor in list(self._blocks.items()):
                self.give(name, descriptor)

    def _exchange(self, name: str, descriptors: list[int]) -> int | None:
        while True:
            with self._connect() as connection, suppress(OSError):
                socket.send_fds(connection, [name.encode()], descriptors)
                answer, held, _, _ = socket.recv_fds(connection, LONGEST_NAME, 1)
                if answer:
                    return held[0] if held else None
            time.sleep(RETRY_SECONDS)

    def _connect(self) -> socket.socket:
        """Connects to the holder, starting one if there is none. Only the process that binds the address does so."""
        abstract = f"\0{self.address}"  # which is no file, and so is free again once its holder has died
        while True:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            if connection.connect_ex(abstract) == 0:
                if is_own_user(connection):
                    return connection
                raise StartError(f"Another user has taken the socket {self.address}, on which weights are shared")
            connection.close()
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, suppress(OSError):
                listener.bind(abstract)
                listener.listen()
                start_holder(listener)
            time.sleep(RETRY_SECONDS)
