"""The notify protocol, heard on a datagram socket as systemd hears it."""

import asyncio
import contextlib
import os
import signal
import socket
import struct
import uuid

import pytest

from tests.harness import PATIENCE, wait_for
from traind.daemon.systemd import notify_systemd

CREDENTIALS = struct.Struct("3i")


@pytest.fixture
def manager(monkeypatch):
    for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        listener.settimeout(PATIENCE)
        yield listener


def test_a_run_reports_ready_its_states_and_pings_from_the_main_process(make_project, manager):
    name = f"traind-test-{uuid.uuid4().hex}"
    manager.bind(f"\0{name}")
    project = make_project()
    project.environment |= {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "200000"}
    project.plant("update-3", "hold")
    daemon = project.start()

    def hear():
        data, [(_, _, sender)], _, _ = manager.recvmsg(4096, socket.CMSG_SPACE(CREDENTIALS.size))
        assert CREDENTIALS.unpack(sender)[0] == daemon.process.pid  # NotifyAccess=main
        return data.decode().split("\n")

    assert hear() == ["READY=1", "STATUS=starting", "WATCHDOG=1"]
    assert daemon.get("/readyz")
    daemon.wait_for(lambda: "STATUS=running" in hear())
    project.wait_until_reached("update-3")
    daemon.send(signal.SIGTERM)
    daemon.wait_for(lambda: "STATUS=draining" in hear())
    assert [hear() for _ in range(3)] == [["WATCHDOG=1"]] * 3
    project.release("update-3")
    daemon.finish(75)


def notify_while(scenario):
    async def main():
        notifying = asyncio.create_task(notify_systemd(lambda: "running"))
        await asyncio.sleep(0)
        result = await asyncio.to_thread(scenario)
        assert not notifying.done()
        notifying.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await notifying
        return result

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("environment", "pings"),
    [
        ({}, False),
        ({"WATCHDOG_USEC": "1000000", "WATCHDOG_PID": "own"}, True),
        ({"WATCHDOG_USEC": "1000000", "WATCHDOG_PID": "parent"}, False),
        ({"WATCHDOG_USEC": "soon"}, False),
    ],
)
def test_it_pings_only_when_asked_to(environment, pings, manager, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    manager.bind("notify")
    pids = {"own": str(os.getpid()), "parent": str(os.getppid())}
    for name, value in (environment | {"NOTIFY_SOCKET": "notify"}).items():
        monkeypatch.setenv(name, pids.get(value, value))
    heard = notify_while(lambda: manager.recv(4096))
    assert heard == b"READY=1\nSTATUS=running" + b"\nWATCHDOG=1" * pings


def test_a_manager_that_is_late_or_not_reading_holds_nothing_up(
    manager, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    monkeypatch.setenv("WATCHDOG_USEC", "100")

    def scenario():
        assert "cannot notify systemd" in caplog.text
        manager.bind("notify")
        wait_for(lambda: "temporarily unavailable" in caplog.text, "a full socket")
        return manager.recv(4096)

    assert notify_while(scenario).startswith(b"READY=1")
