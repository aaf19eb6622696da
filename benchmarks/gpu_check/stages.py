"""Runs stages in turn, so that none can take the time that is kept for the later ones."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check.processes import run_until
from benchmarks.gpu_check.report import Report, Result, all_passed


@dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]
    share: float
    """Its part of the time, in proportion to the others'. It also gets what earlier ones left."""
    is_needed: bool = False
    """Whether the later stages are pointless without it."""
    outcomes: Path | None = None
    """For a stage that runs pytest, the file that the plugin writes."""


def run_stages(stages: Sequence[Stage], seconds: float, report: Report, scratch: Path) -> None:
    """The report has a result for each of the stages, in the same order."""
    end, whole = time.monotonic() + seconds, sum(stage.share for stage in stages)
    for number, (stage, result) in enumerate(zip(stages, report.stages, strict=True)):
        # Nothing is gained by keeping time for stages that cannot run without this one.
        later = [] if stage.is_needed else stages[number + 1 :]
        deadline = end - seconds * sum(each.share for each in later) / whole
        print(f"{stage.name} ...", flush=True)
        _run(stage, deadline, result, report, scratch)
        print(f"{result.text}{stage.name}: {result.outcome}, {result.seconds:.0f} s\n", flush=True)
        if stage.is_needed and result.outcome != "passed":
            return


def _run(stage: Stage, deadline: float, result: Result, report: Report, scratch: Path) -> None:
    started, log = time.monotonic(), scratch / "log"

    def update() -> None:
        result.seconds, result.text = time.monotonic() - started, log.read_text(errors="replace")
        if stage.outcomes and stage.outcomes.exists():
            report.tests = [Result(**each) for each in json.loads(stage.outcomes.read_text())]
        report.write()

    environment = os.environ | {
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # or each daemon would compile the source again
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the system may have any plugins
    }
    result.outcome = "unfinished"
    try:
        code = run_until(deadline, stage.command, environment, log, update)
    finally:
        update()
    if code is None:
        result.outcome = "out of time"
    elif stage.outcomes:  # pytest also exits with 1 for a file that it need not have imported
        result.outcome = "passed" if code in (0, 1) and all_passed(report.tests) else "failed"
    else:
        result.outcome = "passed" if code == 0 else "failed"
    report.write()
