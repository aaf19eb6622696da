"""Bounds the names that a run's metrics have, since each one costs memory and storage for good."""

from collections.abc import Callable, Iterable, Mapping

from traind.core.errors import well_formed

MAX_NAMES = 1000
MAX_NAME_LENGTH = 200
_SHOWN_LENGTH = 60


class MetricNames:
    def __init__(self, known: Iterable[str], warn: Callable[[str], None]) -> None:
        self._known, self._tell = set(known), warn
        self._warned: set[str] = set()

    def admit(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Those whose names are known, or still fit. Each limit is warned of once."""
        return {name: value for name, value in metrics.items() if self._admits(name)}

    def _admits(self, name: str) -> bool:
        if name in self._known:
            return True
        if len(name) > MAX_NAME_LENGTH:
            self._warn(name, f"a name may have at most {MAX_NAME_LENGTH} characters. Shorten it")
        elif name != well_formed(name):
            self._warn(name, "a name must be valid Unicode")
        elif len(self._known) >= MAX_NAMES:
            advice = "Keep steps, ids and other things that vary out of the names"
            self._warn(name, f"a run may have at most {MAX_NAMES} metric names. {advice}")
        else:
            self._known.add(name)
        return name in self._known

    def _warn(self, name: str, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            shown = name if len(name) <= _SHOWN_LENGTH else name[:_SHOWN_LENGTH] + "..."
            self._tell(f"the metric {shown!r} is dropped, as any more like it will be: {cause}")
