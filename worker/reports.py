"""Sends a loop's reports in order, each once its numbers have come from the GPU."""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping

from traind.core.messages import Advanced
from traind.core.progress import Progress
from traind.worker.fetch import Fetch, Number
from traind.worker.metric_names import MetricNames


class Reports:
    """The `Session` adds to it. A report never makes the host wait, and a snapshot lacks none."""

    def __init__(
        self, progress: Progress, names: MetricNames, send: Callable[[Advanced], None]
    ) -> None:
        self._progress, self._names, self._send = progress, names, send
        self._waiting: deque[tuple[Advanced, list[str], Fetch]] = deque()

    def add(self, metrics: Mapping[str, Number], samples: int, blocked_seconds: float) -> None:
        fetch = Fetch(list(metrics.values()))
        is_prompt = fetch.has_arrived and not self._waiting
        progress = self._progress if is_prompt else dataclasses.replace(self._progress)
        self._waiting.append((Advanced(progress, {}, samples, blocked_seconds), [*metrics], fetch))
        while self._waiting and self._waiting[0][2].has_arrived:
            self._send_oldest()

    def send_all(self) -> None:
        while self._waiting:
            self._send_oldest()

    def _send_oldest(self) -> None:
        report, names, fetch = self._waiting.popleft()
        report.metrics.update(self._names.admit(dict(zip(names, fetch.result(), strict=True))))
        self._progress.metrics.update(report.metrics)
        self._send(report)
