"""The launcher: a torch.distributed.elastic agent that starts this node's ranks once.

Whether to start them again is for the daemon to decide, which knows about progress.
"""

import os
import socket
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from traind.core import process
from traind.core.channel import Channel
from traind.core.messages import Launch, RankExited, RankFiles
from traind.trainer.rank import run_rank

_LOOPBACK = "127.0.0.1"
_MONITOR_SECONDS = 0.05


def launch_ranks(launch: Launch, descriptors: list[int]) -> None:
    process.set_name("traind-launcher")
    channel = Channel(descriptors[0])
    files = RankFiles.unpack(descriptors[1:])
    # Left to itself, torch would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # The agent's default list has SIGHUP, and a handler for that would undo `nohup`.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM"
    launcher = os.getpid()

    def become_rank() -> None:
        process.die_with_parent(launcher)
        channel.close()
        own = files[int(os.environ["LOCAL_RANK"])]
        for other in files:
            if other is not own:
                os.close(other.channel)
        run_rank(launch, own, files, listener)

    spec = WorkerSpec(
        role="rank",
        local_world_size=len(files),
        entrypoint=become_rank,
        rdzv_handler=_OneNode(launch.run_id, listener.getsockname()[1]),
        max_restarts=0,
        monitor_interval=_MONITOR_SECONDS,
    )
    _Agent(spec, channel).run()


class _Agent(LocalElasticAgent):
    def __init__(self, spec: WorkerSpec, channel: Channel) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull), start_method="fork")
        self._channel = channel

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Report deaths at once. The stock agent first gives the other ranks 30 s to go."""
        for worker in worker_group.workers:
            ended = os.waitid(os.P_PID, worker.id, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended:
                code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                self._channel.send(RankExited(worker.global_rank, code))
        return RunResult(state=WorkerState.HEALTHY)


class _OneNode(RendezvousHandler):
    """A rendezvous with nobody to wait for, so it needs no port."""

    def __init__(self, run_id: str, port: int) -> None:
        self._run_id = run_id
        self._port = port

    def next_rendezvous(self) -> RendezvousInfo:
        store: Any = dist.HashStore()
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(_LOOPBACK, self._port))

    def get_backend(self) -> str:
        return "one-node"

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True
