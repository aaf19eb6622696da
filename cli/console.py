"""What `traind run` shows: a progress bar on a terminal, and plain lines elsewhere."""

import contextlib
import json
import logging
import sys
import time
from datetime import UTC, datetime

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from traind.cli import text
from traind.daemon.lead.run import Run

log = logging.getLogger("traind")

_LINE_SECONDS = 10.0
_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}


class RunConsole(logging.Handler):
    """Prints the daemon's log and the ranks' output. A reader that goes away does no harm."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._terminal = Console(soft_wrap=True, highlight=False)
        self._live: Live | None = None
        self._run: Run | None = None
        self._next_line = 0.0

    def follow(self, run: Run) -> None:
        self._run = run
        run.training.on_metrics.connect(self._on_metrics)
        is_terminal = sys.stdout.isatty() and not self._terminal.is_dumb_terminal
        if is_terminal and not (self._as_json or self._live):
            self._live = Live(
                console=self._terminal,
                get_renderable=self._bar,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
            self._terminal.show_cursor()  # nobody could bring it back after a `kill -9`

    def close(self) -> None:
        if self._live:
            self._live.stop()
        super().close()

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if record.name != "traind.output":  # that comes line by line, and may have colours
            line = text.log_entry(line)
        if rank := getattr(record, "rank", None):
            line = f"[rank {rank}] {line}"
        if record.levelno >= logging.WARNING:
            line = f"{record.levelname.lower()}: {line}"
        if record.name != "traind.output" and record.levelno < logging.ERROR:
            line = f"{time.strftime('%H:%M:%S', time.localtime(record.created))} {line}"
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        if self._as_json:
            line, stream = self._json(record), sys.stdout
        with contextlib.suppress(OSError, ValueError, SystemExit):  # the reader has gone away
            if self._live and stream.isatty():
                if not getattr(record, "is_progress", False):
                    style = _STYLES.get(record.levelno, "")
                    self._terminal.print(Text.from_ansi(line, style=style))
            else:
                encoding = stream.encoding or "utf-8"
                print(line.encode(encoding, "replace").decode(encoding), file=stream, flush=True)

    def _json(self, record: logging.LogRecord) -> str:
        run = self._run
        members = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "rank": getattr(record, "rank", None),
            "run_id": run.records.run_id if run else None,
        }
        return json.dumps(members)

    def _on_metrics(self, metrics: dict[str, float]) -> None:
        assert self._run is not None
        progress = self._run.training.progress
        if any(name.startswith(("val", "test")) for name in metrics):
            total = progress.total_steps or "?"
            log.info("step %d/%s  %s", progress.step, total, text.pairs(metrics))
        elif "train/loss" in metrics and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            log.info("%s", _describe(self._run), extra={"is_progress": True})

    def _bar(self) -> RenderableType:
        assert self._run is not None
        progress = self._run.training.progress
        row = Table.grid(padding=(0, 1))
        row.add_column(no_wrap=True)
        row.add_column(no_wrap=True)
        row.add_column(no_wrap=True, overflow="ellipsis")
        width = max(5, min(30, self._terminal.width - 85))
        bar = ProgressBar(progress.total_steps or None, progress.step, width=width)
        row.add_row(Text(self._run.lifecycle.state, "bold"), bar, Text(_describe(self._run)))
        return row


def _describe(run: Run) -> str:
    progress = run.training.progress
    if run.lifecycle.state == "starting" and not progress.step:
        return ""
    parts = [f"step {progress.step}/{progress.total_steps or '?'}"]
    if "train/loss" in progress.metrics:
        parts.append(text.pairs({"train/loss": progress.metrics["train/loss"]}))
    if run.lifecycle.state == "running" and (rates := run.training.throughput.rates()):
        left = text.duration(max(0, progress.total_steps - progress.step) / rates[0])
        parts.append(f"{rates[0]:.3g} steps/s" + (f"  {left} left" if progress.total_steps else ""))
    return "  ".join(parts)
