"""Tells systemd that the daemon is ready."""

import os
import socket
from collections.abc import Callable


async def notify_systemd(describe: Callable[[], str]) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(f"READY=1\nSTATUS={describe()}".encode(), address)
