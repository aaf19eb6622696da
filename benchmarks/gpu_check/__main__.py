"""Installs traind with no network, runs the GPU tests and a short benchmark, and reports."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check.install import PYTHON
from benchmarks.gpu_check.report import Report, Result
from benchmarks.gpu_check.stages import Stage, run_stages

_TESTS_SHARE = 255
_BENCHMARKS = {  # each part's rounds, and its share of the time
    "short_checkpoints": (3, 80),
    "short_steps": (1, 70),
    "short_recovery": (2, 65),
    "overhead": (1, 55),
}
_SECONDS_FOR_A_TEST = 150
_MOST_WORKERS = 8


def main() -> None:
    names = ["tests", *_BENCHMARKS]
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default="gpu-check.md")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=525, help="The limit for all of it.")
    arguments = parser.parse_args()
    device = arguments.device
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        work = [pytest_stage(device, scratch), *_benchmarks(device, scratch)]
        stages = [*_preparations(device), *(each for each in work if each.name in arguments.only)]
        title = f"make gpu-check DEVICE={device}, {time.strftime('%Y-%m-%d %H:%M %Z')}"
        report = Report(arguments.report, title, [Result(stage.name) for stage in stages])
        report.write()
        with contextlib.suppress(KeyboardInterrupt):
            run_stages(stages, arguments.seconds, report, scratch)
    for test in report.tests:
        if test.outcome != "passed":
            print(f"{test.outcome}: {test.name}")
    print(f"{report.summary()} The report is {report.path}")
    sys.exit(0 if report.has_passed else 1)


def _preparations(device: str) -> list[Stage]:
    python = [sys.executable, "-m"]
    return [
        Stage("machine", [*python, "benchmarks.gpu_check.machine", device], 0, is_needed=True),
        Stage("install", [*python, "benchmarks.gpu_check.install"], 0, is_needed=True),
    ]


def pytest_stage(device: str, scratch: Path) -> Stage:
    """The workers share the one GPU, and take the tests in the order that pytest collects them."""
    workers = min(max(2, len(os.sched_getaffinity(0)) // 2), _MOST_WORKERS)
    outcomes = scratch / "outcomes.json"
    command = [str(PYTHON), "-m", "pytest", "tests", "-m", "gpu", f"--device={device}"]
    command += ["-p", "xdist.plugin", f"-n{workers}", "--dist=load", "--maxschedchunk=1"]
    command += ["-p", "pytest_timeout", f"--timeout={_SECONDS_FOR_A_TEST}"]
    command += ["-p", "benchmarks.gpu_check.plugin", f"--outcomes={outcomes}"]
    command += ["--continue-on-collection-errors", f"--basetemp={scratch / 'tests'}"]
    command += ["--quiet", "--no-summary", "--tb=short"]
    return Stage("tests", command, _TESTS_SHARE, outcomes=outcomes)


def _benchmarks(device: str, scratch: Path) -> list[Stage]:
    command = [str(PYTHON), "-m", "benchmarks", f"--device={device}", f"--scratch={scratch}"]
    return [
        Stage(name, [*command, f"--rounds={rounds}", "--only", name], share)
        for name, (rounds, share) in _BENCHMARKS.items()
    ]


if __name__ == "__main__":
    main()
