"""`traind drill`: train a stretch twice, disturb one of the two, and compare every step."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from traind.cli.drill_leg import Fault, Leg
from traind.core.config.loading import load_any_config, split_arguments
from traind.core.errors import (
    EXIT_FAILED,
    EXIT_OK,
    EXIT_PREEMPTED,
    EXIT_USAGE,
    TraindError,
    UsageError,
)

_SHOWN_NAMES = 6
_NOT_ATTACHED = re.compile(r"warning: (`.* is not attached.*)")
_EXITS: dict[Fault | None, int] = {"preemption": EXIT_PREEMPTED, "killed daemon": -signal.SIGKILL}

_NOT_REPEATABLE = """\
Likely causes:
  - a generator of your own with no seed: default_rng(), random.Random(), torch.Generator().seed()
  - data whose order or content varies: an unsorted glob or listdir, the clock, the network
  - kernels that are not deterministic, as many on a GPU are: set"""
_LOSES_STATE = """\
Likely causes:
  - a dataset or transform with a generator or a counter of its own. Draw from the global
    generators (random, numpy.random, torch), which traind seeds for each micro-batch
  - an attribute of the model or the step that changes in training and is not in its state_dict.
    Make it a persistent buffer, or save it with get_extra_state and set_extra_state
  - an optimizer or scheduler of your own whose state_dict leaves something out"""
_SCRIPT_LOSES_STATE = """\
Likely causes:
  - a scheduler, a scaler or an average that is not given to traind.attach
  - a variable that one iteration leaves for the next: a counter, a sum, a batch fetched ahead.
    Keep it in run.state, or use run.step
  - an attribute of a module or a dataset that changes in training and is not in a state_dict"""


@dataclass(frozen=True)
class Difference:
    step: int
    names: list[str]

    def __str__(self) -> str:
        more = len(self.names) - _SHOWN_NAMES
        shown = [*self.names[:_SHOWN_NAMES], *([f"and {more} more"] if more > 0 else [])]
        return f"first differ at step {self.step}, in:" + "".join(f"\n  {name}" for name in shown)


class Stretch:
    """One run in the scratch directory, over as many daemons as it takes."""

    def __init__(self, file: Path, overrides: Sequence[str], folder: Path, steps: int) -> None:
        self._file, self._steps = file, steps
        self._notes = folder.with_suffix(".notes")
        self._notes.touch()
        self.warnings: dict[str, None] = {}
        config = load_any_config(file, overrides)
        overlap, arguments = config.settings.checkpoint.overlap, list[str]()
        if config.script:  # both stretches have to start from the same generators
            overrides, arguments = split_arguments(overrides)
            overrides = [*overrides, f"seed={config.settings.seed or 0}"]
        # The run keeps its length, so that a schedule which depends on it is the real one.
        self._overrides = [
            *overrides,
            "cluster.nodes=1",
            "notices=null",
            f"run_dir={folder}",
            "checkpoint={every_steps: 1, keep_last: 1, max_wait_seconds: 1e9}",
            f"checkpoint.overlap={overlap}",
            "api={port: 0}",
            "recovery.max_restarts=1",
            "tensorboard=false",
            *arguments,
        ]

    @property
    def notes(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._notes.read_text().splitlines()]

    @property
    def step(self) -> int:
        return max((note["mark"][0] for note in self.notes), default=0)

    def train(self, fault: Fault | None = None, at: int = 0) -> bool:
        """Returns whether `fault` struck before the stretch was over."""
        notes, pid = str(self._notes), os.getpid()
        leg = Leg(str(self._file), self._overrides, notes, self._steps, fault, at, pid)
        command = [sys.executable, "-P", "-m", "traind.cli.drill_leg", json.dumps(asdict(leg))]
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if done.returncode == EXIT_USAGE:
            raise UsageError(done.stderr.strip().removeprefix("error: "))
        self.warnings |= dict.fromkeys(_NOT_ATTACHED.findall(done.stderr))
        if done.returncode not in (EXIT_OK, _EXITS.get(fault)):
            raise TraindError(f"the job failed in the drill:\n{done.stderr.strip()}")
        return done.returncode != EXIT_OK or any(note["restarts"] for note in self.notes)

    def first_difference(self, other: "Stretch") -> Difference | None:
        own = {tuple(note["mark"]): note["state"] for note in self.notes}
        for note in sorted(other.notes, key=lambda note: note["mark"][0]):
            step, a, b = note["mark"][0], own.get(tuple(note["mark"])), note["state"]
            if a is None:
                # A preemption may save between a step and its evaluation, where nothing else does.
                if step <= self.step and not note["is_extra"]:
                    return Difference(step, ["the position in the data"])
                continue
            if names := [name for name in a | b if a.get(name) != b.get(name)]:
                rank = {"metric": 0, "run.state": 0, "model": 1}
                names.sort(key=lambda name: rank.get(name.replace("/", " ").split()[0], 2))
                return Difference(note["mark"][0], names)
        return None


def run_drill(file: Path, overrides: Sequence[str], steps: int, scratch: Path | None) -> int:
    is_script = load_any_config(file, overrides).script is not None
    if scratch is not None and not scratch.is_dir():
        raise UsageError(f"--scratch: {scratch} is not a folder")
    with tempfile.TemporaryDirectory(prefix="traind-drill-", dir=scratch) as folder:

        def stretch(name: str) -> Stretch:
            print(f"training up to step {steps}, {name}", flush=True)
            return Stretch(file, overrides, Path(folder, name.replace(" ", "-")), steps)

        clean = stretch("undisturbed")
        clean.train()
        steps = min(steps, clean.step)
        disturbed, struck = stretch("disturbed"), []
        faults: list[Fault] = ["killed daemon", "preemption", "killed rank"]
        for number, fault in enumerate(faults, start=1):
            if disturbed.train(fault, at=max(1, number * steps // 5)):
                struck.append(fault)
                print(f"  survived a {fault}", flush=True)
        if not struck:
            raise UsageError(f"the run ends at step {steps}, which is too soon to interrupt it")

        difference = clean.first_difference(disturbed)
        for warning in clean.warnings:
            print(f"loses state on resume: {warning}")
        if difference is None and clean.warnings:
            return EXIT_FAILED
        if difference is None:
            what = "all state agrees" if is_script else "all state and metrics agree"
            print(f"exact: {what} bit for bit, up to step {steps}")
            return EXIT_OK
        again = stretch("undisturbed again")
        again.train()
        if unrepeatable := clean.first_difference(again):
            how = (
                "torch.use_deterministic_algorithms(True)"
                if is_script
                else "train.deterministic to true"
            )
            print(
                f"not repeatable: even two undisturbed runs {unrepeatable}\n{_NOT_REPEATABLE} {how}"
            )
        else:
            causes = _SCRIPT_LOSES_STATE if is_script else _LOSES_STATE
            print(f"loses state on resume: the two runs {difference}\n{causes}")
        return EXIT_FAILED
