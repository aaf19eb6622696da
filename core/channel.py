"""Messages over a socket pair.

They are pickled. That is safe here, because a socket pair has no address: only the daemon and the
children that inherit an end can write to it.
"""

import pickle
import select
import socket
import struct
import threading
from collections.abc import Sequence

HEADER = struct.Struct("!Q")
_MAX_DESCRIPTORS = 253


def frame(message: object) -> bytes:
    body = pickle.dumps(message, protocol=pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class Channel:
    """The blocking end that a child holds."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._sending = threading.Lock()
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        data = frame(message)
        with self._sending:
            sent = socket.send_fds(self._socket, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self._socket.sendall(data[sent:])

    def poll(self, seconds: float = 0.0) -> bool:
        return bool(self._poller.poll(seconds * 1000))

    def receive(self) -> object:
        return self.receive_with_descriptors()[0]

    def receive_with_descriptors(self) -> tuple[object, list[int]]:
        """Raises `EOFError` once the other end is closed."""
        try:
            start, descriptors, _, _ = socket.recv_fds(self._socket, 1, _MAX_DESCRIPTORS)
            (size,) = HEADER.unpack(start + self._read(HEADER.size - len(start)))
            return pickle.loads(self._read(size)), descriptors
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data))):
                raise EOFError
            data += part
        return data
