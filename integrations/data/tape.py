"""Lets an iterator that draws random numbers be brought to the same place again."""

from collections.abc import Callable
from typing import Any, TypeVar

from traind.integrations.generators import Generators, States, get_state, get_states, set_states

T = TypeVar("T")

MOST_BYTES = 16 << 20


class Tape:
    """Counts the calls to an iterator, and notes the generators' states that they drew from.

    Training draws from the same generators between two calls, and a replay has no training. So the
    tape holds a state wherever a call drew from one that the call before had not left.
    """

    def __init__(self, generators: Generators, warn: Callable[[str], None]) -> None:
        self.generators = generators
        """Those that the next calls may draw from."""
        self.calls = 0
        self._warn = warn
        self._left: States = {}
        self._marks: dict[str, list[int]] = {}
        """By generator: for each state its call, and its start and end in the bytes."""
        self._bytes = bytearray()
        self._to_replay: dict[int, States] = {}

    def call(self, work: Callable[[], T]) -> T:
        if self._to_replay:
            set_states(self.generators, self._to_replay.pop(self.calls, {}))
        before = get_states(self.generators)
        try:
            return work()
        finally:
            for name, state in before.items():
                if (after := get_state(self.generators[name])) != state:
                    if state != self._left.get(name):
                        self._note(name, state)
                    self._left[name] = after
            self.calls += 1

    def state(self) -> dict[str, Any]:
        marks = {name: ",".join(map(str, numbers)) for name, numbers in self._marks.items()}
        return {"calls": self.calls, "marks": marks, "bytes": bytes(self._bytes)}

    def cue(self, state: dict[str, Any]) -> None:
        """The calls that follow, up to the saved count, will draw what they drew then."""
        set_states(self.generators, self._left)
        for name, text in state["marks"].items():
            numbers = map(int, text.split(","))
            for call, start, end in zip(numbers, numbers, numbers, strict=True):
                if call >= self.calls:
                    self._to_replay.setdefault(call, {})[name] = state["bytes"][start:end]

    def _note(self, name: str, state: bytes) -> None:
        if (start := len(self._bytes)) > MOST_BYTES:
            self._warn(
                "a sampler or an iterable draws from a generator that training draws from too, too "
                "often to keep a record. From here on a resume is exact only if the order of its "
                "items does not depend on those draws. Give it a generator of its own"
            )
            return
        self._bytes += state
        self._marks.setdefault(name, []).extend([self.calls, start, len(self._bytes)])
