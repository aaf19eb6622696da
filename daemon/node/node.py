"""This machine's part in a run: its buffers, its ranks and its writer. It decides nothing."""

import socket
from collections.abc import Sequence

from traind.core import process
from traind.core.callback import Callback
from traind.core.config.loading import AnyConfig
from traind.core.messages import FromNode, FromWriter, Launch, StartWriter, ToRanks, Write
from traind.daemon.node.forker import Forker
from traind.daemon.node.identity import NodeIdentity
from traind.daemon.node.link import ReplyLink
from traind.daemon.node.memory import create_buffers
from traind.daemon.node.ranks import Ranks
from traind.daemon.node.requests import CollectStacks, EndRanks, NodeAnswer, NodeRequest, StartRanks


class Node:
    def __init__(self, config: AnyConfig, identity: NodeIdentity, store: str) -> None:
        self.config, self.identity, self._store = config, identity, store
        self.forker = Forker(runs_script=config.script is not None)
        self.on_message = Callback[[int, FromNode]]()
        """Hears the ranks. The leader's hears those of the other nodes too."""
        self._buffers = create_buffers(config.settings.cluster.ranks_per_node)
        self._ranks: Ranks | None = None
        self._writer: ReplyLink[Write, FromWriter] | None = None
        self._writer_pid: int | None = None

    async def ask(self, request: NodeRequest) -> NodeAnswer:
        """Do what the leader asks. Raises `ChildDied` if that cannot be done."""
        match request:
            case StartRanks():
                await self.start_ranks(request)
            case CollectStacks():
                return await self._ranks.collect_stacks() if self._ranks else ""
            case EndRanks():
                await self._end_ranks()
            case Write():
                writer = await self._live_writer()
                writer.send(request)
                return await writer.reply()
        return None

    async def start_ranks(
        self, request: StartRanks, listeners: Sequence[socket.socket] = ()
    ) -> None:
        identity, first = self.identity, request.meeting.first_rank
        interface = None if identity.is_alone else identity.interface
        launch = Launch(self.config, self._store, interface, request.plan, request.meeting)
        self._ranks = Ranks(self._buffers, first, self.on_message)
        await self._ranks.start(self.forker, launch, listeners)

    def tell_first_rank(self, message: ToRanks) -> None:
        if self._ranks:
            self._ranks.send(message)

    async def stand_down(self) -> None:
        """The leader is gone. Nothing that it started may go on under the next."""
        if self._writer and not self._writer.closed.done():
            if self._writer_pid:
                process.kill_group(self._writer_pid)
            self._writer.close()
        await self._end_ranks()

    async def _end_ranks(self) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks:
            await ranks.end()

    async def _live_writer(self) -> ReplyLink[Write, FromWriter]:
        if self._writer is None or self._writer.closed.done():
            self._writer = writer = ReplyLink[Write, FromWriter]("the writer")
            buffers = [descriptor for rank in self._buffers for descriptor in rank]
            self._writer_pid = None
            try:
                self._writer_pid = await self.forker.fork(
                    StartWriter(self._store), [writer.child_descriptor, *buffers]
                )
            finally:
                writer.handed_over()
        return self._writer
