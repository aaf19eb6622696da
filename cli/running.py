"""`traind run`: the daemon, with its console and its log file."""

import asyncio
import contextlib
import gc
import logging
import logging.handlers
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from traind.api.server import run_daemon
from traind.cli import text
from traind.cli.console import RunConsole
from traind.core import process
from traind.core.config.loading import AnyConfig
from traind.core.errors import EXIT_FAILED, EXIT_PREEMPTED, TraindError
from traind.daemon.daemon import Daemon
from traind.daemon.lead.run import Run
from traind.daemon.notices.departure import Departure

log = logging.getLogger("traind")

_QUEUED_RECORDS = 100_000
_LAST_LINES_SECONDS = 5.0
_LOG_FILE_BYTES = 50 << 20


def run_config(
    config: AnyConfig,
    accept_changes: bool,
    watch: Callable[[Run], None] = lambda _: None,
    json_logs: bool = False,
) -> NoReturn:
    gc.freeze()
    gc.enable()
    process.set_name("traind")
    console, log_file = RunConsole(json_logs), _LogFile()
    # Printing has a thread of its own, so that a stalled terminal or disk cannot stall the daemon.
    records: queue.Queue[logging.LogRecord] = queue.Queue(_QUEUED_RECORDS)
    printer = logging.handlers.QueueListener(records, log_file, console)
    logging.raiseExceptions = False  # a terminal may vanish, and the drain must go on
    logging.getLogger().addHandler(logging.handlers.QueueHandler(records))
    log.setLevel(logging.INFO)
    printer.start()

    class Observer:
        def started(self, daemon: Daemon) -> None:
            log_file.follow(daemon)
            threading.Thread(target=_exit_if_stuck, args=(daemon.departure,), daemon=True).start()

        def leads(self, run: Run) -> None:
            console.follow(run)
            watch(run)

    # Neither the loop nor the interpreter is shut down in order: that would wait for threads that
    # are stuck on storage.
    try:
        life = run_daemon(config, accept_changes, Observer())
        code = asyncio.new_event_loop().run_until_complete(life)
    except TraindError as error:
        log.error("%s", error)
        code = error.exit_code
    except Exception:
        log.exception("traind itself failed; the checkpoints are unharmed")
        code = EXIT_FAILED

    def finish_printing() -> None:
        with contextlib.suppress(OSError, queue.Full):
            printer.stop()
            console.close()
            sys.stdout.flush()

    finisher = threading.Thread(target=finish_printing, daemon=True)
    finisher.start()
    finisher.join(_LAST_LINES_SECONDS)
    os._exit(code)


def _exit_if_stuck(departure: Departure) -> None:
    """End the process just after the grace time, in case the daemon's own exit is stuck."""
    while not departure.is_overdue(time.monotonic() - 0.75):
        time.sleep(0.25)
    os._exit(EXIT_PREEMPTED)


class _Entries(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = super().format(record)
        return entry if record.name == "traind.output" else text.log_entry(entry)


class _LogFile(logging.Handler):
    """Holds records back until the run has begun, so that a refused start writes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._daemon: Daemon | None = None
        self._held: list[logging.LogRecord] = []
        self._files: dict[Path, logging.Handler] = {}

    def follow(self, daemon: Daemon) -> None:
        self._daemon = daemon

    def emit(self, record: logging.LogRecord) -> None:
        self._held.append(record)
        if self._daemon is None or not self._daemon.has_begun:
            return
        main = self._daemon.directory.log_file
        for held in self._held:
            rank = getattr(held, "rank", None)
            self._file(main if rank is None else main.with_name(f"rank-{rank}.log")).handle(held)
        self._held.clear()

    def _file(self, path: Path) -> logging.Handler:
        if path not in self._files:
            self._files[path] = file = logging.handlers.RotatingFileHandler(
                path, "a", _LOG_FILE_BYTES, 1, "utf-8", delay=True, errors="replace"
            )
            file.setFormatter(_Entries("%(asctime)s %(levelname)s %(message)s"))
        return self._files[path]
