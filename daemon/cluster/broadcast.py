"""Asks the same of all nodes that train."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Iterable, Sequence

from traind.core.messages import Meeting, Plan
from traind.daemon.cluster.roster import Member
from traind.daemon.node.identity import listen
from traind.daemon.node.node import Node
from traind.daemon.node.requests import NodeAnswer, NodeRequest, StartRanks


async def ask_all(nodes: Sequence[Member], request: NodeRequest) -> list[NodeAnswer]:
    """Raises `ChildDied` if one cannot answer, but only when none is at work any more."""
    return await _all(member.ask(request) for member in nodes)


async def start_ranks(nodes: Sequence[Member], own: Node, plan: Plan) -> None:
    """Start the ranks on all nodes. `own` is the first, and the others meet at its ports."""
    address = own.identity.address
    firsts = [0, *itertools.accumulate(member.ranks for member in nodes)]
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(listen(address)) for _ in range(2)]
        agents, ranks = (listener.getsockname()[1] for listener in listeners)
        first, *others = (
            StartRanks(plan, Meeting(address, agents, ranks, index, len(nodes), firsts[index]))
            for index in range(len(nodes))
        )
        asked = (member.ask(request) for member, request in zip(nodes[1:], others, strict=True))
        await _all([own.start_ranks(first, listeners), *asked])


async def _all(work: Iterable[Awaitable[NodeAnswer]]) -> list[NodeAnswer]:
    answers = []
    for answer in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(answer, BaseException):
            raise answer
        answers.append(answer)
    return answers
