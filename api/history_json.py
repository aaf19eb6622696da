"""Writes a `MetricHistory` piece by piece, so that its length costs no memory."""

from collections.abc import AsyncIterator

from pydantic_core import to_json

from traind.daemon.history import History, Selection


async def history_json(history: History, selection: Selection) -> AsyncIterator[bytes]:
    unsent = b'{"name":' + to_json(selection.name)
    for member, column in ((b"steps", "step"), (b"values", "value")):
        unsent += b',"%s":[' % member
        comma = b""
        async for chunk in history.chunks(selection):
            yield unsent + comma + to_json(chunk[column].tolist(), inf_nan_mode="strings")[1:-1]
            unsent, comma = b"", b","
        unsent += b"]"
    yield unsent + b"}"
