"""Watches for warnings that this machine is about to go."""

import asyncio
from collections.abc import Callable

from traind.core.config.loading import Config


async def watch_notices(
    config: Config, preempt: Callable[[str], None], checkpoint: Callable[[str], None]
) -> None:
    """Both callbacks take the cause, for the log."""
    if file := config.settings.notices.file:
        while not (config.folder / file).exists():
            await asyncio.sleep(1)
        preempt(f"{file} appeared")
