"""One set of rank processes and their launcher: start, hear, inspect and end them."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Sequence

from traind.core import process
from traind.core.messages import Launch, RankFiles
from traind.daemon.forker import Forker
from traind.daemon.link import Link
from traind.daemon.output import Output

_STACK_SECONDS = 2.0
_DEATH_SECONDS = 30.0


class Ranks:
    def __init__(
        self, buffers: Sequence[tuple[int, ...]], on_message: Callable[[int, object], None]
    ) -> None:
        self._buffers = buffers
        self._launcher = Link(functools.partial(on_message, -1))
        self._links = [Link(functools.partial(on_message, rank)) for rank in range(len(buffers))]
        self._stack_files = [os.memfd_create("traind-stacks") for _ in buffers]
        self._outputs = [Output(rank) for rank in range(len(buffers))]
        self._group: int | None = None

    @property
    def launcher_is_dead(self) -> bool:
        return self._launcher.closed.done()

    async def start(self, forker: Forker, launch: Launch) -> None:
        descriptors = [self._launcher.child_descriptor]
        for rank, link in enumerate(self._links):
            stacks, output = self._stack_files[rank], self._outputs[rank].child_end
            descriptors += RankFiles(
                link.child_descriptor, stacks, output, self._buffers[rank]
            ).pack()
        try:
            self._group = await forker.fork(launch, descriptors)
        finally:
            for link in (self._launcher, *self._links):
                link.handed_over()

    def send(self, message: object) -> None:
        self._links[0].send(message)

    def stack(self, rank: int) -> str:
        """What the rank's fault handler has written, on a crash or on request."""
        return os.pread(self._stack_files[rank], 1 << 20, 0).decode(errors="replace").strip()

    async def collect_stacks(self, pids: dict[int, int]) -> str:
        for pid in pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, process.STACK_DUMP_SIGNAL)
        stacks: list[str] = []
        for _ in range(20):
            await asyncio.sleep(_STACK_SECONDS / 20)
            before, stacks = stacks, [self.stack(rank) for rank in range(len(self._links))]
            if all(stacks) and stacks == before:
                break
        silent = "no answer: it is stopped, or stuck in the kernel"
        return "\n\n".join(f"rank {rank}:\n{stack or silent}" for rank, stack in enumerate(stacks))

    async def end(self) -> None:
        """Kill them all. On return their last messages are in, and none can touch a buffer."""
        links = [self._launcher, *self._links]
        try:
            if self._group is not None:
                process.kill_group(self._group)
                await asyncio.wait([link.closed for link in links], timeout=_DEATH_SECONDS)
        finally:
            for link in links:
                link.close()
            for descriptor in self._stack_files:
                os.close(descriptor)
            for output in self._outputs:
                output.close()
