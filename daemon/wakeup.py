"""Lets tasks on the event loop sleep until something has changed."""

import asyncio
import contextlib
from collections.abc import Callable

from traind.core.callback import Callback


class Wakeup:
    """Whoever changes a fact calls `wake`, and every task that waits here looks again."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self.on_wake = Callback[[]]()

    def wake(self) -> None:
        self.on_wake()
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self, seconds: float) -> None:
        """Wait for the next `wake`, but no longer than `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()
