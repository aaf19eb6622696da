"""An object store whose client runs in a process of its own.

obstore's threads do not survive a fork. Had a rank started them, a data loader worker whose dataset
uses obstore would hang, or crash the rank, and only on the starts that resume from the store.
"""

import contextlib
import mmap
import os
import socket
import subprocess
import sys
import weakref
from typing import Any

from traind.core import process
from traind.core.buckets.address import is_url, parse_address
from traind.core.channel import Channel
from traind.core.errors import TraindError
from traind.core.files import Bytes, memory_file
from traind.core.store import Store, open_store

_WINDOW_BYTES = 64 << 20

# A request is a method of `Store` with its arguments. A reply is its result, or its error.
_Channel = Channel[Any, Any]


def open_store_apart(location: str, reads_once: bool = False) -> Store:
    """Like `open_store`, for one thread of a process that runs the user's code."""
    return StoreProcess(location) if is_url(location) else open_store(location, reads_once)


class StoreProcess:
    """A `Store` that hands each call to a child process. Ranks read a bucket through it.

    Tensors come back through shared memory. The child ends when this object is dropped.
    """

    def __init__(self, location: str) -> None:
        self._address = parse_address(location)
        ours, theirs = socket.socketpair()
        self._channel = _Channel(ours.detach())
        with theirs, os.fdopen(memory_file("traind-reader"), "r+b") as window:
            window.truncate(_WINDOW_BYTES)
            self._window = memoryview(mmap.mmap(window.fileno(), 0))
            descriptors = [theirs.fileno(), window.fileno()]
            arguments = [location, *map(str, [os.getpid(), *descriptors])]
            with process.preemption_blocked():
                child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, *arguments], pass_fds=descriptors
                )
        weakref.finalize(self, _end, child, self._channel)

    def location(self, key: str = "") -> str:
        return self._address.url_of(key) if key else str(self._address)

    def put(self, key: str, data: Bytes) -> None:
        self._call("put", key, bytes(data))

    def create(self, key: str, data: Bytes) -> None:
        self._call("create", key, bytes(data))

    def get(self, key: str) -> bytes:
        return bytes(self._call("get", key))

    def get_into(self, key: str, start: int, buffer: memoryview) -> int:
        done = 0
        while True:
            wanted = min(len(buffer) - done, _WINDOW_BYTES)
            count: int = self._call("get_into", key, start + done, wanted)
            buffer[done : done + count] = self._window[:count]
            done += count
            if count < wanted or done == len(buffer):
                return done

    def list(self, folder: str) -> dict[str, int]:
        return dict(self._call("list", folder))

    def delete(self, key: str) -> None:
        self._call("delete", key)

    def discard_partial(self, folder: str) -> None:
        self._call("discard_partial", folder)

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            self._channel.send((method, arguments))
            answer = self._channel.receive()
        except (EOFError, ConnectionError):
            raise OSError(f"the process that reads {self.location()} has died") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _end(child: "subprocess.Popen[bytes]", channel: _Channel) -> None:
    channel.close()
    child.kill()
    child.wait()


def _serve(location: str, channel: _Channel, window: memoryview) -> None:
    store = None
    while isinstance(request := channel.receive(), tuple):
        method, arguments = request
        if method == "get_into":
            arguments = (*arguments[:2], window[: arguments[2]])
        try:
            store = store or open_store(location)
            answer = getattr(store, method)(*arguments)
        except (OSError, ValueError, TraindError) as error:
            answer = error
        channel.send(answer)


if __name__ == "__main__":
    parent, channel_descriptor, window_descriptor = map(int, sys.argv[2:])
    process.die_with_parent(parent)
    process.set_name("traind-reader")
    with contextlib.suppress(EOFError, ConnectionError):
        shared = memoryview(mmap.mmap(window_descriptor, 0))
        _serve(sys.argv[1], Channel(channel_descriptor), shared)
