"""What the leader asks of any node, its own included."""

from dataclasses import dataclass

from traind.core.messages import FromWriter, Meeting, Plan, Write


@dataclass(frozen=True)
class StartRanks:
    plan: Plan
    meeting: Meeting


@dataclass(frozen=True)
class CollectStacks:
    pass


@dataclass(frozen=True)
class EndRanks:
    """On its answer the ranks' last messages are in, and none can touch a buffer."""


NodeRequest = StartRanks | CollectStacks | EndRanks | Write
NodeAnswer = str | FromWriter | None
"""`CollectStacks` is answered with text, `Write` by the writer, and the others with nothing."""
