"""Metrics and probes as TensorBoard events."""

import base64
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from traind.core.extras import optional_import
from traind.core.probes import Probe, ProbeSet

log = logging.getLogger("traind")


class TensorBoard:
    """Mirrors what `Records` gets. A failed write is reported once, and the run goes on."""

    def __init__(self, folder: Path) -> None:
        def module(name: str) -> Any:
            return optional_import(f"tensorboard.{name}", "`tensorboard: true`")

        self._events = module("compat.proto.event_pb2")
        self._summaries = module("compat.proto.summary_pb2")
        self._texts = module("plugins.text.summary_v2")
        self._writer_type = module("summary.writer.event_file_writer").EventFileWriter
        self._folder = folder
        self._writer: Any = None
        self._has_failed = False

    def rewind(self, step: int) -> None:
        """TensorBoard drops the earlier events from a session's first step on."""
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._add(step + 1, session_log=start)

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._add(step, summary=self._summaries.Summary(value=values))

    def add_probes(self, probes: ProbeSet) -> None:
        values = [v for name, probe in probes.probes.items() for v in self._values(name, probe)]
        self._add(probes.step, summary=self._summaries.Summary(value=values))

    def flush(self) -> None:
        if self._writer and not self._has_failed:
            try:
                self._writer.flush()
            except OSError as error:
                self._give_up(error)

    def _values(self, name: str, probe: Probe) -> list[Any]:
        values: list[Any] = []
        for index, media in enumerate(probe.media):
            data = base64.b64decode(media.base64)
            image = {"width": media.width, "height": media.height, "encoded_image_string": data}
            values.append({"tag": f"{name}/{index}", "image": image})
        if probe.texts:
            # TensorBoard reads text as Markdown, in which an indented block stays as it is.
            blocks = ["    " + text.replace("\n", "\n    ") for text in probe.texts]
            values += self._texts.text_pb(name, blocks).value
        if histogram := probe.histogram:
            members = {"min": histogram.edges[0], "max": histogram.edges[-1], "sum": histogram.sum}
            members |= {"num": sum(histogram.counts), "sum_squares": histogram.sum_of_squares}
            buckets = {"bucket_limit": histogram.edges[1:], "bucket": histogram.counts}
            values.append({"tag": name, "histo": {**members, **buckets}})
        for kind, numbers in (("count", probe.counts), ("share", probe.shares)):
            values += [{"tag": f"{name}/{kind}/{k}", "simple_value": n} for k, n in numbers.items()]
        return values

    def _add(self, step: int, **content: Any) -> None:
        if self._has_failed:
            return
        try:
            # With no limit on its queue, adding never waits for the disk.
            self._writer = self._writer or self._writer_type(str(self._folder), 0, flush_secs=5)
            self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._has_failed = True
        log.warning("no more TensorBoard events until the next start: %s", error)
