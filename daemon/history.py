"""Metric history: the segments in the store, with the newest points laid over them from memory."""

import asyncio
import bisect
import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from traind.core import documents
from traind.core.store import Store
from traind.daemon.history_cache import HistoryCache
from traind.daemon.segments import Segment, Series, last_segment, segment_key


class History:
    """The event loop adds, rewinds, seals and queries. One other thread flushes."""

    def __init__(self, store: Store, run_id: str, cache_file: Path | None) -> None:
        self._store = store
        self._written = last_segment(store)
        self._cache = HistoryCache(store, run_id, cache_file)
        self._sealed: deque[Segment] = deque()
        self._open: Segment | None = None
        self._step = 0

    def rewind(self, step: int) -> None:
        """Training goes on from `step`. The points after it will be replaced."""
        segment = self._open or Segment(keep_through=step)
        series = {name: points.between(-1, step) for name, points in segment.series.items()}
        self._open = Segment(keep_through=min(step, segment.keep_through), series=series)
        self._step = step

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._open = self._open or Segment(keep_through=self._step)
        for name, value in metrics.items():
            self._open.series.setdefault(name, Series()).add(step, value)
        self._step = step

    def seal(self) -> None:
        """Hand the points so far to the next `flush`."""
        if self._open:
            self._sealed.append(self._open)
        self._open = None

    def has_news(self) -> bool:
        """Whether another daemon has added a segment since the store was read."""
        return last_segment(self._store) > self._written

    def flush(self, check_fence: Callable[[], None] = lambda: None) -> None:
        while self._sealed:
            key, data = segment_key(self._written + 1), documents.encode(self._sealed[0])
            try:
                self._store.create(key, data)
            except FileExistsError:  # of the two that wrote it, the one that was replaced gives way
                check_fence()
                self._store.put(key, data)
            self._written += 1
            self._sealed.popleft()

    async def series(self, name: str, since_step: int = -1) -> Series:
        # In this order a segment that is being flushed is at worst seen twice, which is harmless.
        in_memory = [*self._sealed.copy(), *filter(None, [self._open])]
        written = self._written
        overlays = [
            (segment.keep_through, segment.series.get(name, Series()).between(since_step, math.inf))
            for segment in in_memory
        ]

        def read() -> Series:
            series = self._cache.series(written, name, since_step)
            for keep_through, points in overlays:
                kept = bisect.bisect_right(series.steps, keep_through)
                del series.steps[kept:], series.values[kept:]
                for step, value in zip(points.steps, points.values, strict=True):
                    series.add(step, value)
            return series

        return await asyncio.to_thread(read)


def downsample(series: Series, max_points: int) -> Series:
    """At most `max_points` real points: the last, and the extremes of equal stretches before it."""
    count = len(series.steps)
    if count <= max_points:
        return series
    values = series.values

    def highest(index: int) -> float:
        return math.inf if math.isnan(values[index]) else values[index]

    stretches = (max_points - 1) // 2
    chosen = {count - 1, *([max(range(count), key=highest)] if max_points % 2 == 0 else [])}
    for number in range(stretches):
        stretch = range(number * count // stretches, (number + 1) * count // stretches)
        chosen.update((min(stretch, key=highest), max(stretch, key=highest)))
    order = sorted(chosen)
    return Series([series.steps[index] for index in order], [values[index] for index in order])
