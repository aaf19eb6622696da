"""This node's identity in the cluster, from the config and from whatever started it."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import psutil

from traind.core.config.cluster import node_range
from traind.core.config.loading import AnyConfig
from traind.core.errors import UsageError

LOOPBACK = "127.0.0.1"
# Slurm's count for the step, not the job: a script that runs no `srun` starts a single daemon.
_COUNT_VARIABLES = ("PET_NNODES", "GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES")
_ORDER_VARIABLES = (
    "NODE_RANK",
    "PET_NODE_RANK",
    "GROUP_RANK",
    "SLURM_NODEID",
    "JOB_COMPLETION_INDEX",
)


@dataclass(frozen=True)
class NodeIdentity:
    """This node's name and address, and how many nodes the run may have."""

    name: str
    order: int
    """The ranks are numbered node by node: the leader's first, then in this order."""
    address: str
    interface: str
    fewest_nodes: int
    most_nodes: int

    @property
    def is_alone(self) -> bool:
        return self.most_nodes == 1


def find_identity(config: AnyConfig, environment: Mapping[str, str] = os.environ) -> NodeIdentity:
    cluster = config.settings.cluster
    variable = next((name for name in _COUNT_VARIABLES if environment.get(name)), "")
    try:
        fewest, most = node_range(cluster.nodes or environment.get(variable, 1))
    except ValueError as error:
        raise UsageError(f"{variable} {error}; or set cluster.nodes") from None
    name = cluster.node_name or socket.gethostname()
    if most == 1:
        return NodeIdentity(name, 0, LOOPBACK, "lo", 1, 1)

    orders = (environment.get(name, "") for name in _ORDER_VARIABLES)
    order = next((int(text) for text in orders if text.isdecimal()), 0)
    interfaces = {
        address.address: interface
        for interface, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6)
    }
    if cluster.address:
        candidates = list(_resolve(cluster.address))
    else:
        candidates = [a for a in _guesses(environment) if not ipaddress.ip_address(a).is_loopback]
    for address in candidates:
        if address in interfaces:
            return NodeIdentity(name, order, address, interfaces[address], fewest, most)
    cause = "it is no address of this node" if cluster.address else "it cannot be guessed"
    raise config.source.error(
        ("cluster", "address"),
        f"{cause}. Name the one that the other nodes reach, among {', '.join(interfaces)}",
    )


def _guesses(environment: Mapping[str, str]) -> Iterator[str]:
    yield from _resolve(environment.get("POD_IP"))
    for peer in _resolve(environment.get("MASTER_ADDR") or environment.get("PET_MASTER_ADDR")):
        # Connecting a datagram socket sends nothing, but has the kernel choose the route.
        with contextlib.suppress(OSError), socket.socket(family(peer), socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))
            yield probe.getsockname()[0]
    yield from _resolve(socket.gethostname())


def _resolve(host: str | None) -> Iterator[str]:
    with contextlib.suppress(OSError, UnicodeError):
        for *_, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM) if host else []:
            yield str(address[0])


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listen(address: str) -> socket.socket:
    """Listen on a free port of this address. Left to itself, torch would use every interface."""
    return socket.create_server((address, 0), family=family(address), backlog=4096)
