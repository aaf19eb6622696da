"""The launcher: a torch.distributed.elastic agent that starts this node's ranks once.

Whether to start them again is for the daemon to decide, which knows about progress.
"""

import os
import traceback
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
from traind.worker.group import meet
from traind.worker.rank import Loop, run_rank

_MONITOR_SECONDS = 0.05


def launch_ranks(loop: Loop, launch: Launch, descriptors: list[int]) -> None:
    process.set_name("traind-launcher")
    channel = Channel(descriptors[0])
    meeting = launch.meeting
    listeners = descriptors[1:3] if meeting.node == 0 else []
    files = RankFiles.unpack(descriptors[1 + len(listeners) :])
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        chosen = launch.interface and os.environ.get(variable, launch.interface)
        os.environ[variable] = chosen or "lo"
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
        try:
            run_rank(loop, launch, own, files, listeners[1] if listeners else None)
        finally:  # an orderly exit would wait for loader workers, which ignore its SIGTERM
            traceback.print_exc()
            os._exit(1)

    spec = WorkerSpec(
        role="rank",
        local_world_size=len(files),
        entrypoint=become_rank,
        rdzv_handler=_Rendezvous(launch, listeners[0] if listeners else None),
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
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        for worker in worker_group.workers:
            ended = os.waitid(os.P_PID, worker.id, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended:
                code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                self._channel.send(RankExited(worker.global_rank, code))
        return RunResult(state=WorkerState.HEALTHY)


class _Rendezvous(RendezvousHandler):
    """The leader has chosen the nodes, so it is a fixed one, and lasts for one attempt."""

    def __init__(self, launch: Launch, listener: int | None) -> None:
        self._launch, self._listener = launch, listener

    def next_rendezvous(self) -> RendezvousInfo:
        meeting = self._launch.meeting
        store: Any = dist.HashStore()
        if meeting.nodes > 1:
            store = meet(self._launch, meeting.launchers_port, self._listener)
        ranks_store = RendezvousStoreInfo(meeting.address, meeting.ranks_port)
        return RendezvousInfo(store, meeting.node, meeting.nodes, ranks_store)

    def get_backend(self) -> str:
        return "traind"

    def get_run_id(self) -> str:
        return self._launch.plan.run_id

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True
