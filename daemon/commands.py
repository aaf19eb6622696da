"""Commands. Each records a wish at once, and is done when that has taken effect."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Coroutine
from typing import Any, Literal

from pydantic import BaseModel

from traind.core.errors import TraindError
from traind.daemon.journal import Pause, Resume, now
from traind.daemon.orders import Answer, Orders
from traind.daemon.run import Run

log = logging.getLogger("traind")

_KEPT_COMMANDS = 10_000
Kind = Literal["checkpoint", "pause", "resume", "stop"]


class Command(BaseModel):
    id: str
    kind: Kind
    time: str
    state: Literal["pending", "done", "failed"] = "pending"
    step: int | None = None
    error: str | None = None


class ConflictError(Exception):
    """The command makes no sense in the run's state."""


class Commands:
    def __init__(self, run: Run, orders: Orders) -> None:
        self._run, self._orders = run, orders
        self._known: dict[str, Command] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def find(self, identifier: str) -> Command | None:
        return self._known.get(identifier)

    async def wait(self, command: Command, seconds: float) -> None:
        if task := self._tasks.get(command.id):
            await asyncio.wait([task], timeout=seconds)

    def checkpoint(self) -> Command:
        self._refuse_if_ending("take a checkpoint")
        return self._start(
            "checkpoint", self._checkpointed(self._orders.issue("snapshot", "request"))
        )

    def pause(self, release: bool) -> Command:
        self._refuse_if_ending("pause")
        records = self._run.records
        if records.journal.pause is None or (release and not self._run.is_released):
            log.info("pausing" + (" and freeing the device" if release else ""))
            records.record(Pause(release=release))
        self._orders.overtake(self._run.progress.step)
        return self._start("pause", self._paused(self._orders.issue("pause", "pause")))

    def resume(self) -> Command:
        self._refuse_if_ending("resume")
        if self._run.records.journal.pause is None and self._run.phase != "paused":
            return self._start("resume", self._resumed(None))
        log.info("resuming")
        self._run.records.record(Resume())
        self._orders.overtake(self._run.progress.step)
        return self._start("resume", self._resumed(self._orders.issue("resume")))

    def stop(self) -> Command:
        run = self._run
        if run.leaving != "stop" or run.outcome:
            self._refuse_if_ending("stop")
            log.info("stopping on request")
            run.records.record(Resume(kind="stop"))
            run.leaving = "stop"
        return self._start("stop", self._stopped())

    async def close(self) -> None:
        """The run has ended: fail whatever still waits for it."""
        if tasks := list(self._tasks.values()):
            await asyncio.wait(tasks, timeout=0.5)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _refuse_if_ending(self, verb: str) -> None:
        if self._run.leaving or self._run.outcome:
            raise ConflictError(f"cannot {verb}: the run is {self._run.state}")

    def _start(self, kind: Kind, effect: Coroutine[Any, Any, int]) -> Command:
        command = Command(id=secrets.token_hex(8), kind=kind, time=now())
        self._known[command.id] = command
        if len(self._known) > _KEPT_COMMANDS:
            del self._known[next(iter(self._known))]
        self._tasks[command.id] = asyncio.create_task(self._follow(command, effect))
        self._run.wake()
        return command

    async def _follow(self, command: Command, effect: Coroutine[Any, Any, int]) -> None:
        try:
            command.step = await effect
            command.state = "done"
        except (TraindError, asyncio.CancelledError) as error:
            command.state, command.error = "failed", str(error) or "the run ended first"
        finally:
            del self._tasks[command.id]

    async def _checkpointed(self, order: asyncio.Future[Answer]) -> int:
        if (await order).nothing_to_save:
            raise TraindError("there is nothing to save: the ranks have not taken a step")
        return await self._saved(order)

    async def _saved(self, order: asyncio.Future[Answer]) -> int:
        answer = await order
        if answer.saving:
            await asyncio.shield(answer.saving)
        return answer.step

    async def _paused(self, order: asyncio.Future[Answer]) -> int:
        run = self._run
        try:
            await self._make_durable()
            step = await self._saved(order)
        except TraindError as error:
            raise TraindError(f"the run pauses, but {error}") from None
        if run.records.journal.pause and not run.leaving:
            await run.until(lambda: not run.is_released or not run.workers)
        return step

    async def _resumed(self, order: asyncio.Future[Answer] | None) -> int:
        if self._run.records.is_claimed:  # also when repeated: the first may not have been recorded
            await self._make_durable()
        return (await order).step if order else self._run.progress.step

    async def _stopped(self) -> int:
        run = self._run
        with contextlib.suppress(TraindError):  # the outcome says whether the store works
            await self._make_durable()
        await run.until(lambda: run.outcome)
        if run.outcome not in ("stopped", "finished"):
            cause = f": {run.last_error.message}" if run.last_error else ""
            raise TraindError(f"the run ended as {run.outcome}{cause}")
        newest = run.records.catalog.newest
        return newest.progress.step if newest else 0

    async def _make_durable(self) -> None:
        try:
            await self._run.records.flush()
        except OSError as error:
            raise TraindError(f"the command could not be recorded in the store: {error}") from None
