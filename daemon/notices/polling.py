"""Asks a cloud's metadata service for notices, through any outage, until one calls for a drain."""

import asyncio
import logging
from collections.abc import Callable

import httpx

from traind.core.config.notices import CloudName
from traind.daemon.notices.clouds import CLOUDS, ReplyError
from traind.daemon.notices.outage import Outage

log = logging.getLogger("traind")

# The shortest notice is 30 s, and Azure allows a machine five requests a second.
_POLL_SECONDS = 1.0
_TIMEOUT_SECONDS = 2.0


async def wait_for_reclaim(
    name: CloudName, endpoint: str | None, checkpoint: Callable[[str], None]
) -> str:
    """Returns the cause. A notice that only warns of a risk calls `checkpoint`, once."""
    url = endpoint or CLOUDS[name].endpoint
    outage = Outage(f"read {name} notices from {url}")
    machine: str | None = None
    last_warning: str | None = None
    # trust_env: through a proxy, the answers would be about the proxy's machine.
    async with httpx.AsyncClient(base_url=url, timeout=_TIMEOUT_SECONDS, trust_env=False) as http:
        cloud = CLOUDS[name](http)
        while True:
            try:
                # Some services say "no notice" with a 404, as any wrong server would too.
                if machine is None:
                    machine = await cloud.machine()
                    log.info("watching for %s notices about %s", name, machine)
                notice = await cloud.notice(machine)
            except (httpx.HTTPError, ReplyError) as error:
                outage.note(str(error) or type(error).__name__)
            else:
                outage.clear()
                if notice and notice.drain:
                    return notice.cause
                if notice and notice.cause != last_warning:
                    checkpoint(notice.cause)
                last_warning = notice.cause if notice else None
            await asyncio.sleep(_POLL_SECONDS)
