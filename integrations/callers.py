"""Looks at the script's frames, for what it has no way to tell traind."""

import gc
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, GeneratorType

_OURS = str(Path(__file__).parent)
_MARK = ".was there at the resume"


def user_frame() -> FrameType:
    """The innermost one that is not traind's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def is_called_by_traind() -> bool:
    """Of the function that calls this."""
    return sys._getframe(2).f_code.co_filename.startswith(_OURS)


def is_generator_frame(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def count_in_generator(frame: FrameType, what: str) -> int:
    """How often this was called for that frame before. The count is kept among its variables,
    since a frame takes no weak reference."""
    count: int = frame.f_locals.get(name := f".{what}", 0)
    frame.f_locals[name] = count + 1
    return count


def mark_generators() -> None:
    """Those that exist now, so that `is_in_marked_generator` can tell them from later ones."""
    for thing in gc.get_objects():
        if type(thing) is GeneratorType and thing.gi_frame and not thing.gi_running:
            thing.gi_frame.f_locals[_MARK] = True


def is_in_marked_generator(frame: FrameType | None) -> bool:
    while frame and not (is_generator_frame(frame) and _MARK in frame.f_locals):
        frame = frame.f_back
    return frame is not None


def variables() -> Iterator[tuple[str, object]]:
    """Those of the functions that are under way in the script, and of their modules."""
    frame: FrameType | None = user_frame()
    while frame and frame.f_globals.get("__name__") != "traind.integrations.script":
        yield from list(frame.f_globals.items())
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            where = frame.f_code.co_qualname
            yield from ((f"{where}.{name}", value) for name, value in frame.f_locals.items())
        frame = frame.f_back
