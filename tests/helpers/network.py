"""Machines on one switch, each a network namespace. The host's own network is not touched."""

import ctypes
import os
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

_CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True)


class Network:
    def __init__(self):
        self._prefix = f"traind-test-{uuid.uuid4().hex[:8]}"
        self._switch = f"{self._prefix}-switch"
        if not shutil.which("ip"):
            pytest.skip("needs iproute2")
        try:
            _ip("netns", "add", self._switch)
        except subprocess.CalledProcessError:
            pytest.skip("needs the right to make network namespaces")
        self._made = [self._switch]
        _ip("-n", self._switch, "link", "add", "switch", "up", "type", "bridge")

    def address(self, number):
        return f"10.77.0.{number + 1}"

    def machine(self, number):
        """The name of its namespace."""
        name, port = f"{self._prefix}-{number}", f"port{number}"
        if name not in self._made:
            _ip("netns", "add", name)
            self._made.append(name)
            _ip(
                "-n",
                self._switch,
                "link",
                "add",
                port,
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                name,
            )
            _ip("-n", self._switch, "link", "set", port, "master", "switch", "up")
            _ip("-n", name, "address", "add", f"{self.address(number)}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                _ip("-n", name, "link", "set", link, "up")
        return name

    def unplug(self, number):
        """Its packets vanish from here on, and no connection is told."""
        _ip("-n", self._switch, "link", "set", f"port{number}", "nomaster")

    def plug_in(self, number):
        _ip("-n", self._switch, "link", "set", f"port{number}", "master", "switch")

    def thread_on(self, number):
        """An executor whose sockets and child processes are those of that machine."""

        def enter():
            descriptor = os.open(f"/run/netns/{self.machine(number)}", os.O_RDONLY)
            assert ctypes.CDLL(None).setns(descriptor, _CLONE_NEWNET) == 0
            os.close(descriptor)

        return ThreadPoolExecutor(1, initializer=enter)

    def close(self):
        for name in self._made:
            _ip("netns", "delete", name)
