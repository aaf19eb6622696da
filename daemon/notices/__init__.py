"""Watches for warnings that this machine is about to go. Each drains the run, as SIGTERM does.

The watchers read a clock, a file or a cloud's metadata service, and only report what they see.
`Departure` remembers the first notice. Nothing here touches the ranks or the store.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable

from traind.core.config.loading import AnyConfig
from traind.daemon.notices.deadline import earliest_deadline, wait_for_deadline
from traind.daemon.notices.trigger import wait_for_trigger

log = logging.getLogger("traind")

# Taken on import, since opening the store can be slow, and that time is part of the daemon's life.
_STARTED = time.time()


async def watch_notices(
    config: AnyConfig, preempt: Callable[[str], None], checkpoint: Callable[[str], None]
) -> None:
    """Call `preempt` when this machine must go, and `checkpoint` when it is only at risk.

    Both get the cause, for the log.
    """
    notices, grace = config.settings.notices, config.settings.recovery.grace_seconds

    async def drain_after(cause: Awaitable[str], key: str) -> None:
        try:
            preempt(await cause)
        except Exception:  # the training, and the other watchers, are still worth having
            log.exception("%s is no longer watched", key)

    async with asyncio.TaskGroup() as watchers:
        if deadline := earliest_deadline(_STARTED, notices.time_limit_seconds, grace, os.environ):
            watchers.create_task(drain_after(wait_for_deadline(deadline), "the time limit"))
        if notices.file:
            file = config.folder / os.path.expanduser(notices.file)  # noqa: PTH111 (Path's raises)
            watchers.create_task(drain_after(wait_for_trigger(file, _STARTED), "notices.file"))
        if notices.cloud:
            # httpx would add to the start-up of every run.
            from traind.daemon.notices.polling import wait_for_reclaim

            reclaim = wait_for_reclaim(notices.cloud, notices.endpoint, checkpoint)
            watchers.create_task(drain_after(reclaim, "notices.cloud"))
