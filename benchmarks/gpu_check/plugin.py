"""A pytest plugin that keeps the outcome of every test in a file, from the moment it is known."""

import json
from collections.abc import Sequence
from pathlib import Path

import pytest

from benchmarks.gpu_check.report import Outcome, Result, write_whole


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="The JSON file for the outcomes.")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to this process
        config.pluginmanager.register(Recorder(config.rootpath, config.getoption("outcomes")))


class Recorder:
    def __init__(self, root: Path, file: Path) -> None:
        self._root, self._file = root, file
        self._results: dict[str, Result] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Some files need packages that the kit lacks. That matters only if they have GPU tests."""
        if report.passed:
            return
        path = self._root / report.nodeid
        if path.is_file() and "gpu" not in path.read_text():
            print(f"{report.nodeid} cannot be imported here, and has no GPU test.")
        else:
            self._note_report(report)

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        for name in ids:
            self._results.setdefault(name, Result(name))
        self._save()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._results[report.nodeid].seconds += report.duration
        if report.when == "call" or not report.passed:
            self._note_report(report)

    def _note_report(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            captured = (f"--- {title} ---\n{text}" for title, text in report.sections)
            self._note(report.nodeid, "failed", "\n".join([report.longreprtext, *captured, ""]))
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "It is an xfail."
            self._note(report.nodeid, "skipped", reason)
        else:
            self._note(report.nodeid, "passed")

    def _note(self, name: str, outcome: Outcome, text: str = "") -> None:
        result = self._results.setdefault(name, Result(name))
        result.outcome = outcome
        result.text += text
        self._save()

    def _save(self) -> None:
        write_whole(self._file, json.dumps([vars(result) for result in self._results.values()]))
