"""Another daemon: tell it things, ask it things, and notice when it falls silent."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable

from traind.core.errors import TraindError
from traind.daemon.cluster import protocol as p
from traind.daemon.cluster.wire import Wire
from traind.daemon.node.link import ChildDied
from traind.daemon.node.requests import NodeAnswer

log = logging.getLogger("traind")

Emit = Callable[[p.HttpPart], Awaitable[None]]
Answerer = Callable[[p.Request, Emit], Awaitable[NodeAnswer]]

BEATS_IN_A_TIMEOUT = 10
_HANG_UP_SECONDS = 2.0
_PARTS_UNDER_WAY = 8


class Peer:
    """Requests and notifications in both directions, over one `Wire`.

    The leader has one for each follower, and a follower one for its leader. Messages are handled in
    the order that they were sent, so a rank's last words arrive before the answer to `EndRanks`.
    Every `ask` ends, with an answer or with the peer's loss. A long answer comes in parts, and a
    slow reader holds up only its own.
    """

    def __init__(
        self, wire: Wire, name: str, answer: Answerer, hear: Callable[[p.Notification], None]
    ) -> None:
        self.name = name
        self._wire, self._answer, self._hear = wire, answer, hear
        self._ids = itertools.count()
        self._asked: dict[int, asyncio.Queue[p.Part | p.Reply]] = {}
        self._room: dict[int, asyncio.Semaphore] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self.is_lost = False

    async def serve(self, timeout: float, heartbeat: Callable[[], p.Notification]) -> str:
        """Send heartbeats and handle messages until the peer is lost. Returns how it was lost."""
        beating = asyncio.create_task(self._beat(timeout / BEATS_IN_A_TIMEOUT, heartbeat))
        try:
            while True:
                async with asyncio.timeout(timeout):
                    message = await self._wire.receive()
                self._dispatch(message)
        except TimeoutError:
            return f"it was silent for {timeout:g} s"
        except (OSError, EOFError):
            return "its connection closed"
        finally:
            self.is_lost = True
            self._wire.close()
            for task in (beating, *self._answering.values()):
                task.cancel()
            for identifier, answers in self._asked.items():
                answers.put_nowait(p.Reply(identifier, error=f"node {self.name} was lost"))

    def rename(self, name: str) -> None:
        """A follower goes by its address until it has said its name."""
        self.name = name

    def tell(self, message: p.DaemonMessage) -> None:
        self._wire.send(message)

    async def ask(self, request: p.Request, on_part: Emit | None = None) -> NodeAnswer:
        """Raises `ChildDied` if the peer is lost, or could not do it."""
        if self.is_lost:
            raise ChildDied(f"node {self.name} was lost")
        identifier = next(self._ids)
        self._asked[identifier] = answers = asyncio.Queue[p.Part | p.Reply]()
        self.tell(p.Call(identifier, request))
        try:
            while isinstance(reply := await answers.get(), p.Part):
                if on_part:
                    await on_part(reply.part)
                self.tell(p.Taken(identifier))
        except BaseException:
            self.tell(p.Cancel(identifier))
            raise
        finally:
            del self._asked[identifier]
        if reply.error is not None:
            raise ChildDied(reply.error)
        return reply.answer

    async def part_with(self, last_message: p.Dismissal) -> None:
        self.tell(last_message)
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self._wire.hang_up(), _HANG_UP_SECONDS)

    def _dispatch(self, message: p.DaemonMessage) -> None:
        match message:
            case p.Call(identifier, request):
                task = asyncio.create_task(self._reply(identifier, request))
                self._answering[identifier] = task
                task.add_done_callback(lambda _: self._answering.pop(identifier))
            case p.Cancel(identifier):
                if identifier in self._answering:
                    self._answering[identifier].cancel()
            case p.Taken(identifier):
                if identifier in self._room:
                    self._room[identifier].release()
            case p.Part(identifier) | p.Reply(identifier):
                if identifier in self._asked:
                    self._asked[identifier].put_nowait(message)
            case _:
                self._hear(message)

    async def _reply(self, identifier: int, request: p.Request) -> None:
        self._room[identifier] = room = asyncio.Semaphore(_PARTS_UNDER_WAY)

        async def emit(part: p.HttpPart) -> None:
            await room.acquire()
            self.tell(p.Part(identifier, part))

        try:
            self.tell(p.Reply(identifier, await self._answer(request, emit)))
        except Exception as error:
            if not isinstance(error, ChildDied | TraindError):
                log.exception("cannot answer node %s", self.name)
            self.tell(p.Reply(identifier, error=str(error) or type(error).__name__))
        finally:
            del self._room[identifier]

    async def _beat(self, seconds: float, heartbeat: Callable[[], p.Notification]) -> None:
        while True:
            self.tell(heartbeat())
            await asyncio.sleep(seconds)
