"""Where a script is in its loops, and where a resume has to get to."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from traind.core.errors import START_ANEW, UsageError

Kind = Literal["script", "epochs", "steps", "batches"]
Moment = dict[str, Any]
"""What the script's own lines can see at some point: generators, `run.state` and schedules."""

_MOMENTS_KEPT = 8


def length_of(iterable: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(iterable)
    return None


@dataclass(eq=False)
class Loop:
    """A loop that is under way. The script itself counts as one with a single iteration."""

    kind: Kind
    ordinal: int = 0
    """How many loops began before it, in the same iteration of the loop around it."""
    length: int | None = None
    source: str = ""
    """What it goes through."""
    first: int = 0
    """The number that its range starts with."""
    index: int = 0
    has_trained: bool = False
    will_train: bool = False
    """As far as can be told at its start. Until then it might be a validation, on one rank."""
    is_open: bool = True
    top: Moment | None = None
    """The start of this iteration, in a loop that has others inside."""
    ended: dict[int, Moment] = field(default_factory=dict)
    """By ordinal, the ends of this iteration's loops that trained. The others are simply redone."""
    made: Counter[str] = field(default_factory=Counter)
    """What this iteration has made: loops, loaders and iterators."""

    def advance(self) -> None:
        self.index, self.top, self.ended, self.made = self.index + 1, None, {}, Counter()

    def state(self) -> dict[str, Any]:
        names = ("kind", "ordinal", "source", "first", "index", "top")
        return {name: getattr(self, name) for name in names} | {"ended": dict(self.ended)}


class Loops:
    """The stack of loops. Those over epochs may nest, and one over steps or batches is innermost.

    A loop inside that one is not on the stack: it has no boundaries, and only hands out items.
    """

    def __init__(self) -> None:
        self.stack = [Loop("script")]
        self.ticks = 0
        """The iterations that have begun, of all loops."""
        self.goal: list[dict[str, Any]] = []
        """While catching up: the saved stack."""
        self._last_trained: str | None = None

    @property
    def innermost(self) -> Loop:
        return self.stack[-1]

    def enter(self, kind: Kind, length: int | None, source: str) -> Loop | None:
        around = self.innermost
        if around.kind == "batches" and kind != "batches" and not around.has_trained:
            self.leave(around)  # the script has only looked at a batch, or trains on it in steps
        elif around.kind in ("steps", "batches"):
            return None
        made = self.innermost.made
        self.stack.append(Loop(kind, made["loop"], length, source))
        made["loop"] += 1
        is_next_lap = kind == "batches" and len(self.stack) == 2 and source == self._last_trained
        self.innermost.will_train = kind == "epochs" or is_next_lap
        return self.innermost

    def leave(self, loop: Loop, end: Moment | None = None) -> None:
        while loop.is_open:
            self.stack.pop().is_open = False
        if end is not None:
            self._last_trained = loop.source
            ended = self.innermost.ended
            ended[loop.ordinal] = end
            for ordinal in list(ended)[-_MOMENTS_KEPT - 1 : -_MOMENTS_KEPT]:
                ended[ordinal] = {"step": ended[ordinal]["step"]}

    def note_update(self) -> None:
        for loop in self.stack:
            loop.has_trained = True

    def birth(self, what: str) -> str:
        """A name for something that is made now. A resume that makes it again gets the same."""
        made = self.innermost.made
        made[what] += 1
        return f"{what} #{made[what]}" + (f" at {path}" if (path := self._path()) else "")

    def would_make_again(self, birth: str) -> bool:
        """Whether a resume at this point would run the line that made it."""
        return self._path().startswith(birth.partition(" at ")[2])

    @property
    def nesting(self) -> list[int]:
        """Which loops the script is in, whatever their iterations."""
        return [loop.ordinal for loop in self.stack[1:]]

    def saved_end(self, loop: Loop) -> Moment | None:
        """While catching up: the end of a loop that has just begun, if it had ended."""
        is_on_the_way = self._is_on_the_way(len(self.stack) - 1)
        return self.goal[len(self.stack) - 2]["ended"].get(loop.ordinal) if is_on_the_way else None

    def saved_place(self, loop: Loop) -> dict[str, Any] | None:
        """While catching up: where this innermost loop was, if it was under way."""
        if not self._is_on_the_way(len(self.stack)):
            return None
        saved = self.goal[len(self.stack) - 1]
        if saved["kind"] != loop.kind:
            raise self.lost()
        return saved

    def leads_to_goal(self, loop: Loop) -> bool:
        return self._is_on_the_way(self.stack.index(loop) + 1)

    def lost(self) -> UsageError:
        where = ", ".join(f"item {each['index']} of run.{each['kind']}" for each in self.goal[1:])
        return UsageError(
            f"the resumed script did not come to where it was saved ({where or 'outside any loop'})"
            ". If it left a loop because of weights that were not yet loaded, put those "
            "lines under `if not run.catching_up`. If its loops have been changed, undo that, or "
            f"{START_ANEW}."
        )

    def _is_on_the_way(self, depth: int) -> bool:
        """Whether the outermost so many loops are the saved ones."""
        own = [loop.ordinal for loop in self.stack[:depth]]
        return own == [saved["ordinal"] for saved in self.goal[:depth]]

    def _path(self) -> str:
        return "".join(f"{loop.ordinal}:{loop.index}/" for loop in self.stack[1:])
