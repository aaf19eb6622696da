"""The trigger file. It is never removed, since other nodes may have yet to see it."""

import asyncio
import logging
import time
from pathlib import Path

from traind.daemon.notices.outage import Outage

log = logging.getLogger("traind")

_POLL_SECONDS = 0.5


async def wait_for_trigger(file: Path, started: float) -> str:
    """Returns once the file is written or touched. One from before `started` does not count."""
    outage = Outage(f"look for {file} (notices.file)")
    stale: int | None = None
    is_first_look = True
    while True:
        try:
            modified = await asyncio.to_thread(_modified, file)  # a network folder can hang
        except OSError as error:
            outage.note(error.strerror or str(error))
        else:
            outage.clear()
            # Only the first look compares clocks: a file server's may differ from ours.
            if is_first_look and modified is not None and not _is_since(modified, started):
                stale = modified
                log.warning(
                    "ignoring %s, which was there before this start; touch it to drain", file
                )
            if modified not in (None, stale):
                return f"{file} {'appeared' if stale is None else 'was touched'}"
            is_first_look, stale = False, modified
        await asyncio.sleep(_POLL_SECONDS)


def _modified(file: Path) -> int | None:
    try:
        return file.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _is_since(modified: int, started: float) -> bool:
    """A date in the future is not: it would drain every start until then."""
    return started <= modified / 1e9 <= time.time()
