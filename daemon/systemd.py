"""Tells systemd that the daemon is ready, what it is doing, and that it is still alive."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable

from traind.daemon.notices.outage import Outage

log = logging.getLogger("traind")

_STATUS_SECONDS = 1.0


async def notify_systemd(describe: Callable[[], str]) -> None:
    """Ping systemd from the supervisor's event loop, so that the pings stop if that is stuck."""
    name = os.environ.get("NOTIFY_SOCKET")
    if not name:
        return
    address = "\0" + name[1:] if name.startswith("@") else name
    watchdog = _watchdog_seconds()
    outage = Outage(f"notify systemd at {name}")
    told: str | None = None
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.setblocking(False)  # a manager that has stopped reading must not stop the daemon
        while True:
            status = describe()
            lines = ["READY=1"] if told is None else []
            lines += [f"STATUS={status}"] if status != told else []
            lines += ["WATCHDOG=1"] if watchdog else []
            try:
                if lines:
                    manager.sendto("\n".join(lines).encode(), address)
            except OSError as error:
                outage.note(str(error))
            else:
                outage.clear()
                told = status
            await asyncio.sleep(min(_STATUS_SECONDS, watchdog / 2) if watchdog else _STATUS_SECONDS)


def _watchdog_seconds() -> float | None:
    microseconds, own_pid = os.environ.get("WATCHDOG_USEC"), str(os.getpid())
    if not microseconds or os.environ.get("WATCHDOG_PID", own_pid) != own_pid:
        return None
    if not microseconds.isdecimal():
        log.warning("ignoring WATCHDOG_USEC: %r is not a count of microseconds", microseconds)
        return None
    return float(microseconds) / 1e6
