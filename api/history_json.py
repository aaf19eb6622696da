"""Writes a `MetricHistory` piece by piece, so that its length costs no memory."""

import asyncio
from collections.abc import AsyncIterator

from pydantic_core import to_json

from traind.daemon.history.history import History, Selection

_PART_BYTES = 1 << 15


async def history_json(history: History, selection: Selection) -> AsyncIterator[bytes]:
    unsent = b'{"name":' + to_json(selection.name)
    for member, column in ((b"steps", "step"), (b"values", "value")):
        unsent += b',"%s":[' % member
        comma = b""
        async for chunk in history.chunks(selection):
            unsent += comma + to_json(chunk[column].tolist(), inf_nan_mode="strings")[1:-1]
            comma = b","
            if len(unsent) >= _PART_BYTES:
                yield unsent
                unsent = b""
                await asyncio.sleep(0)  # sending need not wait, and a client may have hung up
        unsent += b"]"
    yield unsent + b"}"
