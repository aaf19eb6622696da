"""How the kit shares out its time and judges what it ran, with real commands as its stages."""

import sys
from dataclasses import replace

import psutil
import pytest

from benchmarks.gpu_check.__main__ import pytest_stage
from benchmarks.gpu_check.report import Report, Result
from benchmarks.gpu_check.stages import Stage, run_stages

PASSES = "def test_passes(): pass"
SKIPS = "def test_skips(): pytest.skip('one GPU is too few')"
FAILS = "def test_fails(): assert 'left' == 'right'"


def python(name, code, share=1, **options):
    return Stage(name, [sys.executable, "-c", code], share, **options)


def check(folder, stages, seconds=100):
    report = Report(folder / "report.md", "A check", [Result(stage.name) for stage in stages])
    run_stages(stages, seconds, report, folder)
    return report


def outcomes(results):
    return [result.outcome for result in results]


def suite(folder, *tests, **other_files):
    """The kit's own pytest command, on these tests in place of ours."""
    files = {
        "conftest": "def pytest_addoption(parser): parser.addoption('--device')",
        "test_cases": "\n".join(
            ["import os, time, pytest", "pytestmark = pytest.mark.gpu", *tests]
        ),
    }
    (folder / "cases").mkdir()
    (folder / "cases" / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    for name, text in (files | other_files).items():
        (folder / "cases" / f"{name}.py").write_text(text)
    stage = pytest_stage("cpu", folder)
    rest = [str(folder / "cases") if word == "tests" else word for word in stage.command[1:]]
    return replace(stage, command=[sys.executable, *rest, "-n1"])


def test_a_hang_leaves_the_later_stages_their_time_and_no_process(tmp_path):
    hang = "import subprocess as s, time; "
    hang += "print(s.Popen(['sleep', '99'], start_new_session=True).pid); time.sleep(99)"
    look = f"print('hangs: out of time' in open({str(tmp_path / 'report.md')!r}).read())"
    stages = [python("hangs", hang), python("fails", "1 / 0", 4), python("looks", look, 5)]
    report = check(tmp_path, stages, seconds=20)
    assert outcomes(report.stages) == ["out of time", "failed", "passed"]
    assert report.stages[2].text == "True\n"
    assert "ZeroDivisionError" in report.path.read_text()
    assert not report.has_passed
    living = [p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"]
    assert int(report.stages[0].text) not in living


def test_nothing_runs_after_a_needed_stage_has_failed(tmp_path):
    report = check(tmp_path, [python("machine", "exit(1)", is_needed=True), python("later", "")])
    assert outcomes(report.stages) == ["failed", "not run"]


@pytest.mark.parametrize(
    ("tests", "unimportable", "passes"),
    [
        ([PASSES, SKIPS], "import absent", True),
        ([PASSES], "import absent\npytestmark = pytest.mark.gpu", False),
        ([SKIPS], "", False),
    ],
    ids=["another file cannot be imported", "GPU tests cannot be imported", "all are skipped"],
)
def test_a_pass_needs_every_gpu_test_found_and_one_run(tmp_path, tests, unimportable, passes):
    report = check(tmp_path, [suite(tmp_path, *tests, test_other=unimportable)])
    assert report.has_passed == passes
    assert sum("::" in test.name for test in report.tests) == len(tests)


def test_the_report_has_every_test_when_pytest_is_killed(tmp_path):
    kills = "def test_kills(): time.sleep(1); os.kill(os.getppid(), 9); time.sleep(99)"
    report = check(tmp_path, [suite(tmp_path, FAILS, SKIPS, kills, PASSES)])
    assert outcomes(report.tests) == ["failed", "skipped", "unfinished", "not run"]
    for text in ("NOT PASSED", "assert 'left' == 'right'", "one GPU is too few"):
        assert text in report.path.read_text()
