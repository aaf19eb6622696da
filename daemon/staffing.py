"""Between attempts: sit out a pause, let nodes go, and wait until there are enough to train."""

import contextlib
import logging
import time

from traind.daemon.cluster.roster import Member
from traind.daemon.leader import Leader
from traind.daemon.link import ChildDied
from traind.daemon.run import Run

log = logging.getLogger("traind")

_LOOK_SECONDS = 0.25


class Staffing:
    def __init__(self, run: Run, leader: Leader) -> None:
        self._run, self._leader, self._roster = run, leader, run.roster
        self._said = ""

    async def wait_for_work(self) -> bool:
        """True once `roster.crew` can start ranks. False means: leave."""
        run, roster = self._run, self._roster
        while not run.leaving:
            if run.fatal:
                raise run.fatal
            if roster.leavers:
                await self._let_leavers_go()
                continue
            if run.is_released:
                run.phase = "paused"
                run.goodput.switch("paused")
            elif await self._has_crew():
                return not run.leaving
            self._answer_orders()
            run.wake()
            await run.changed(_LOOK_SECONDS)
        return False

    async def _has_crew(self) -> bool:
        run, leader, roster = self._run, self._leader, self._roster
        if run.phase not in ("starting", "recovering"):
            run.phase = "recovering" if roster.crew and run.phase != "paused" else "starting"
            run.goodput.switch(run.phase)
        await run.unless_leaving(self._warm_up())
        if run.leaving or (wanted := leader.wanted_crew()) is None:
            self._say_what_is_missing()
            return bool(run.leaving)
        self._said = ""
        if wanted != roster.crew:
            await self._change_crew(wanted)
        return not (roster.lost or roster.leavers)

    async def _warm_up(self) -> None:
        with contextlib.suppress(ChildDied):  # the attempt will meet this too, and report it
            await self._leader.node.forker.warm()
        self._roster.own.warm_since = self._roster.own.warm_since or time.monotonic()

    async def _change_crew(self, wanted: list[Member]) -> None:
        unsaved = await self._leader.save_last("resize")
        if unsaved and not self._roster.lost:
            log.warning("going on with the same nodes, since the last steps are not saved")
        else:
            self._leader.change_crew(wanted)

    async def _let_leavers_go(self) -> None:
        leavers = self._roster.leavers
        if unsaved := await self._leader.save_last("preempt"):
            log.error("the last checkpoint could not be written: %s", unsaved)
        for member in leavers:
            if not member.lost:
                member.dismiss()

    def _answer_orders(self) -> None:
        """No ranks are there to do it."""
        leader = self._leader
        retry_at = leader.checkpointer.retry_at
        is_retry_due = retry_at and time.monotonic() > retry_at and not leader.checkpointer.is_busy
        if leader.orders.open or is_retry_due:
            leader.save_from_memory("pause" if self._run.records.journal.pause else "request")

    def _say_what_is_missing(self) -> None:
        roster = self._roster
        if len(roster.members) < roster.fewest:
            store = self._run.records.store.location()
            text = f"waiting for nodes: {len(roster.members)} of {roster.fewest} are here"
            if text != self._said:
                log.info("%s. They find each other through %s", text, store)
            self._said = text
