"""The one report of a check. It is true at every moment, so a kill leaves a useful one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Outcome = Literal["not run", "unfinished", "passed", "skipped", "failed", "out of time"]
_LONGEST_TEXT = 20_000


@dataclass
class Result:
    """What became of a stage or of a test."""

    name: str
    outcome: Outcome = "not run"
    seconds: float = 0.0
    text: str = ""


@dataclass
class Report:
    path: Path
    title: str
    stages: list[Result]
    tests: list[Result] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        return all(stage.outcome == "passed" for stage in self.stages)

    def summary(self) -> str:
        verdict = "Passed" if self.has_passed else "NOT PASSED"
        return f"{verdict}. Stages: {_count(self.stages)}. Tests: {_count(self.tests) or 'none'}."

    def write(self) -> None:
        lines = [f"# {self.title}", "", self.summary()]
        lines += [*_table("Stage", self.stages), *_table("Test", self.tests)]
        for result in (*self.stages, *self.tests):
            if text := result.text.strip("\n"):
                heading = f"## {result.name}: {result.outcome}"
                lines += ["", heading, "", "````", _shorten(text), "````"]
        write_whole(self.path, "\n".join([*lines, ""]))


def all_passed(tests: Iterable[Result]) -> bool:
    """Skipped tests are no failure, but they alone are no pass."""
    return {test.outcome for test in tests} - {"skipped"} == {"passed"}


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def _count(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def _table(kind: str, results: Sequence[Result]) -> list[str]:
    rows = [f"| `{each.name}` | {each.outcome} | {each.seconds:.0f} |" for each in results]
    return ["", f"| {kind} | Outcome | Seconds |", "|---|---|---|", *rows] if rows else []


def _shorten(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
