"""A TCP connection between two daemons. Each proves that it has the token, and signs every frame.

The token itself is never sent. Frames are not encrypted.
"""

import asyncio
import dataclasses
import hmac
import io
import pickle
import secrets
import struct
import sys
from typing import cast

from pydantic import BaseModel

from traind.daemon.cluster.protocol import DaemonMessage

_MAGIC = b"traind/1"
_NONCE_BYTES, _MAC_BYTES = 16, 32
_LENGTH = struct.Struct("!I")
_MOST_UNSENT_BYTES = 1 << 30
_MESSAGE_MODULES = (
    "traind.core.manifest",
    "traind.core.messages",
    "traind.core.progress",
    "traind.core.rundir",
    "traind.core.steering",
    "traind.daemon.cluster.protocol",
    "traind.daemon.node.requests",
)


class WrongTokenError(ConnectionError):
    """The other end could not prove that it has the same token."""


class Wire:
    """Signed messages in order. `accept` and `connect` make one, after the handshake."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, keys: tuple[bytes, bytes]
    ) -> None:
        self._reader, self._writer = reader, writer
        self._sending_key, self._receiving_key = keys
        self._sent = self._received = 0
        self._has_hung_up = False

    def send(self, message: DaemonMessage) -> None:
        if self._writer.transport.get_write_buffer_size() > _MOST_UNSENT_BYTES:
            self.close()
        if not (self._writer.is_closing() or self._has_hung_up):
            body, self._sent = pickle.dumps(message, protocol=5), self._sent + 1
            signature = _sign(self._sending_key, self._sent.to_bytes(8), body)
            self._writer.write(_LENGTH.pack(len(body)) + signature + body)

    async def receive(self) -> DaemonMessage:
        """Raises `OSError` or `EOFError` once the connection is of no more use."""
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        signature = await self._reader.readexactly(_MAC_BYTES)
        body, self._received = await self._reader.readexactly(length), self._received + 1
        expected = _sign(self._receiving_key, self._received.to_bytes(8), body)
        if not hmac.compare_digest(signature, expected):
            raise ConnectionError("a frame was altered on its way")
        return cast(DaemonMessage, _MessageReader(io.BytesIO(body)).load())

    def close(self) -> None:
        self._writer.transport.abort()

    async def hang_up(self) -> None:
        """Return when the other end has closed too, so that it has read all that was sent."""
        if not self._writer.is_closing():
            self._has_hung_up = True
            self._writer.write_eof()
            await self._writer.wait_closed()


async def accept(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str, leader: str
) -> Wire:
    greeting = _MAGIC + leader.encode() + secrets.token_bytes(_NONCE_BYTES)
    writer.write(greeting)
    key = _sign(token.encode(), greeting, await reader.readexactly(_NONCE_BYTES))
    if not hmac.compare_digest(await reader.readexactly(_MAC_BYTES), _sign(key, b"follower")):
        writer.write(bytes(_MAC_BYTES))
        raise WrongTokenError
    writer.write(_sign(key, b"leader"))
    return Wire(reader, writer, (_sign(key, b"down"), _sign(key, b"up")))


async def connect(address: str, port: int, token: str, leader: str) -> Wire:
    reader, writer = await asyncio.open_connection(address, port)
    try:
        name = _MAGIC + leader.encode()
        greeting = await reader.readexactly(len(name) + _NONCE_BYTES)
        if not greeting.startswith(name):
            raise ConnectionRefusedError("another program has its port by now")
        nonce = secrets.token_bytes(_NONCE_BYTES)
        key = _sign(token.encode(), greeting, nonce)
        writer.write(nonce + _sign(key, b"follower"))
        if not hmac.compare_digest(await reader.readexactly(_MAC_BYTES), _sign(key, b"leader")):
            raise WrongTokenError
    except BaseException:
        writer.transport.abort()
        raise
    return Wire(reader, writer, (_sign(key, b"up"), _sign(key, b"down")))


def _sign(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


class _MessageReader(pickle.Unpickler):
    """Unpickles only plain data and our messages, so the token gives no way to run code here."""

    def find_class(self, module: str, name: str) -> type:
        members = vars(sys.modules[module]) if module in _MESSAGE_MODULES else {}
        found: type | None = members.get(name)
        is_own = isinstance(found, type) and found.__module__ == module
        if is_own and found and (dataclasses.is_dataclass(found) or issubclass(found, BaseModel)):
            return found
        raise ConnectionError(f"{module}.{name} is no message")
