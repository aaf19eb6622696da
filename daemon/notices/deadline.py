"""The wall-clock limit: the config's own, or the end of the Slurm job."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

log = logging.getLogger("traind")

_SLURM_END = "SLURM_JOB_END_TIME"
_DEFAULT_MARGIN_SECONDS = 60.0


class Deadline(NamedTuple):
    time: float
    """When the drain starts, in seconds since 1970."""
    cause: str


def earliest_deadline(
    started: float, limit: float | None, grace: float | None, environment: Mapping[str, str]
) -> Deadline | None:
    deadlines = []
    if limit:
        deadlines.append(Deadline(started + limit, f"the time limit of {limit:g} s is reached"))
    if end := _slurm_end(started, environment.get(_SLURM_END, "")):
        # A job that is shorter than the margin must still train, or it would requeue for ever.
        margin = min(grace or _DEFAULT_MARGIN_SECONDS, (end - started) / 2)
        deadlines.append(Deadline(end - margin, f"the Slurm job ends in {margin:.0f} s"))
    return min(deadlines, default=None)


async def wait_for_deadline(deadline: Deadline) -> str:
    log.info("a time limit will end this daemon in %.0f s", max(0, deadline.time - time.time()))
    # In short sleeps, because the loop's clock stands still while the machine is suspended.
    while (left := deadline.time - time.time()) > 0:
        await asyncio.sleep(min(left, 1.0))
    return deadline.cause


def _slurm_end(started: float, text: str) -> float | None:
    if not text:
        return None
    if not text.isdecimal():
        log.warning("ignoring %s: %r is not a count of seconds since 1970", _SLURM_END, text)
        return None
    if float(text) <= started:  # the job was extended, or this shell has outlived it
        log.warning("ignoring %s: that time has passed", _SLURM_END)
        return None
    return float(text)
