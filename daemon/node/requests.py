"""What the leader asks of any node, its own included."""

from dataclasses import dataclass

from traind.core.messages import FromWriter, Meeting, Plan, Write


@dataclass(frozen=True)
class StartRanks:
    plan: Plan
    meeting: Meeting


@dataclass(frozen=True)
class CollectStacks:
    """Have each rank dump its Python stack, to show where it hangs."""


@dataclass(frozen=True)
class EndRanks:
    """Kill the ranks. By the answer their last messages are in, and none can touch a buffer."""


NodeRequest = StartRanks | CollectStacks | EndRanks | Write
NodeAnswer = str | FromWriter | None
"""`CollectStacks` is answered with text, `Write` by the writer, and the others with nothing."""
