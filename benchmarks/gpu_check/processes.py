"""Runs a command until a deadline, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.gpu_check import ROOT

_TAG = "GPU_CHECK_TAG"
_EXIT_SECONDS = 5


def run_until(
    deadline: float,
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    meanwhile: Callable[[], None],
) -> int | None:
    """Returns the exit code, or None if `time.monotonic()` reached the deadline first."""
    tag = uuid.uuid4().hex
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**environment, _TAG: tag},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, 1))
            meanwhile()
        return None
    finally:
        _kill_all(tag)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)


def _kill_all(tag: str) -> None:
    """Daemons start sessions of their own and may be orphans, but they keep their environment."""
    give_up_at = time.monotonic() + _EXIT_SECONDS
    while (tagged := _tagged(tag)) and time.monotonic() < give_up_at:
        for pid in tagged:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)


def _tagged(tag: str) -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{_TAG}={tag}".encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found
