"""`traind logs`: from the files of a run directory, or from a daemon's events."""

import os
import sys
import time
from pathlib import Path

from traind.api.client import Client
from traind.api.connection import Connection
from traind.cli import text
from traind.core.errors import UsageError
from traind.daemon.records.events import Event

_POLL_SECONDS = 0.2


def show_logs(target: str, follow: bool, rank: int | None) -> None:
    if "://" not in target:
        if file := _find_file(Path(target), rank, follow):
            _show_file(file, follow)
        return
    if rank is not None:
        raise UsageError("--rank: a rank's output is only in the run directory; name that")
    last = "0"
    for _, identifier, data in Connection(target).events(last, "log", follow=False):
        if data:
            last = identifier or last
            _print(Event.model_validate(data))
    for event in Client(target).events(last, ["log"]) if follow else []:
        _print(event)


def _print(event: Event) -> None:
    print(event.time, event.level.upper(), text.log_entry(event.message), flush=True)


def _find_file(run_dir: Path, rank: int | None, wait: bool) -> Path | None:
    """Find the log that was written last, on any node. A rank has none until it has printed."""
    if not any(run_dir.glob("nodes/*/traind.log")):
        raise UsageError(f"{run_dir} has no nodes/*/traind.log; is it a run directory?")
    pattern = "nodes/*/traind.log" if rank is None else f"nodes/*/rank-{rank}.log"
    if not any(run_dir.glob(pattern)):
        print(f"no rank {rank} has printed anything in {run_dir}", file=sys.stderr, flush=True)
    while wait and not any(run_dir.glob(pattern)):
        time.sleep(_POLL_SECONDS)
    return max(run_dir.glob(pattern), key=lambda file: file.stat().st_mtime, default=None)


def _show_file(path: Path, follow: bool) -> None:
    while True:
        with path.open(encoding="utf-8", errors="replace") as file:
            is_rotated = False
            while not is_rotated:
                is_rotated = path.exists() and path.stat().st_ino != os.fstat(file.fileno()).st_ino
                for line in file:
                    sys.stdout.write(text.printable(line))
                sys.stdout.flush()
                if not follow:
                    return
                time.sleep(_POLL_SECONDS)
