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
from typing import TYPE_CHECKING, Generic

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from traind.core.messages import Message

Sent = TypeVar("Sent", default="Message")
Received = TypeVar("Received", default="Message")

HEADER = struct.Struct("!Q")
_MAX_DESCRIPTORS = 253


def frame(message: Sent) -> bytes:
    body = pickle.dumps(message, protocol=pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class Channel(Generic[Sent, Received]):
    """The blocking end of a socket pair, which a child of the daemon holds.

    Any thread may send, and messages arrive whole and in order. A bare `Channel` carries any
    `Message`; `Channel[RankMessage, ToRanks]` narrows what it sends and receives.
    """

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._sending = threading.Lock()
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Sent, descriptors: Sequence[int] = ()) -> None:
        data = frame(message)
        with self._sending:
            sent = socket.send_fds(self._socket, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self._socket.sendall(data[sent:])

    def poll(self, seconds: float = 0.0) -> bool:
        return bool(self._poller.poll(seconds * 1000))

    def receive(self) -> Received:
        return self.receive_with_descriptors()[0]

    def receive_with_descriptors(self) -> tuple[Received, list[int]]:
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
