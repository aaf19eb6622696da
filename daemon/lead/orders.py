"""Orders to the ranks that have no answer yet. They outlive the ranks that first got them."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from traind.core.errors import TraindError
from traind.core.manifest import Reason
from traind.core.messages import STAGING_ACTIONS, Action, Order
from traind.daemon.lead.checkpointer import Saving

EVALUATION_NEEDS_THE_DEVICE = "cannot evaluate: the pause has freed the device"


@dataclass(frozen=True)
class Answer:
    """The step at which an order was obeyed, and the write that it has started, if any."""

    step: int
    saving: Saving | None = None
    nothing_to_save: bool = False


class Orders:
    """The orders that the ranks have yet to answer.

    Commands, the attempt and the leader issue them. Each new attempt calls `connect`, which sends
    the open ones again, so an order is not lost with the ranks that first got it.
    """

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._open: dict[int, tuple[Order, asyncio.Future[Answer]]] = {}
        self._send: Callable[[Order], None] | None = None

    @property
    def open(self) -> list[Order]:
        return [order for order, _ in self._open.values()]

    @property
    def want_snapshot(self) -> bool:
        return any(order.action in STAGING_ACTIONS for order in self.open)

    def issue(
        self, action: Action, reason: Reason | None = None, scale: float = 1.0
    ) -> asyncio.Future[Answer]:
        order = Order(next(self._ids), action, reason, scale)
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._open[order.id] = order, answer
        if self._send:
            self._send(order)
        return answer

    def overtake(self, step: int) -> None:
        """Call before a pause or a resume, so that new ranks are not sent an outdated one."""
        for order, answer in list(self._open.values()):
            if order.action == "pause":
                self._open[order.id] = Order(order.id, "snapshot", order.reason), answer
            elif order.action == "resume":
                self.answer([order.id], Answer(step))

    def connect(self, send: Callable[[Order], None] | None) -> None:
        self._send = send
        if send:
            for order in self.open:
                send(order)

    def answer(self, identifiers: Iterable[int], answer: Answer) -> None:
        for identifier in identifiers:
            _, future = self._open.pop(identifier, (None, None))
            if future and not future.done():
                future.set_result(answer)

    def refuse(self, identifier: int, error: TraindError) -> None:
        if not (future := self._open.pop(identifier)[1]).done():
            future.set_exception(error)
