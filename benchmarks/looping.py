"""What the loop costs, and how quickly it comes back."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from typing import Any

import psutil

import traind
from benchmarks.contenders import (
    Contender,
    HandLoop,
    Mark,
    Options,
    Script,
    Traind,
    model,
    running,
    times,
)
from benchmarks.report import Verdict, against_best, show
from traind.api.connection import find_daemon

TORCHRUN = "torchrun with DCP"
_STEP_SECONDS, _STEPS = 0.010, 50
_STEP_TARGETS = {"cpu": 1.03, "cuda": 1.02}
_KILL_SECONDS = 30
_SCRIPT_STEPS = 5


def overhead(options: Options) -> list[Verdict]:
    sized = model("Small", width=256, rows=_rows_for_a_step(options))
    return compare_steps(options, "A step", sized, _STEPS)


def compare_steps(options: Options, title: str, state: dict[str, Any], steps: int) -> list[Verdict]:
    """With traind's defaults, snapshots in memory included. A turn has so many `steps`."""
    verdicts = []
    for optimizer, fused in (("fused AdamW", True), ("default AdamW", False)):
        with (
            running(HandLoop(options, state, fused)) as plain,
            running(Traind(options, state, fused=fused)) as ours,
        ):
            turns = _take_turns(plain, ours, options.rounds, steps)
        verdicts.append(_judge_steps(f"{title}, {optimizer}", turns, _STEP_TARGETS[options.device]))
    return verdicts


def script_overhead(options: Options) -> list[Verdict]:
    """A script under `traind.attach`, beside the same script on its own."""
    verdicts, sized = [], model("Small", width=256, rows=_rows_for_a_step(options))
    for workers in (0, 1):
        with (
            running(Script(options, sized, workers, is_attached=False)) as plain,
            running(Script(options, sized, workers, is_attached=True)) as ours,
        ):
            turns = _take_turns(plain, ours, options.rounds, _STEPS)
        measure = "A script's step" + ", with a worker" * workers
        verdicts.append(_judge_steps(measure, turns, _STEP_TARGETS["cpu"]))
    return verdicts


def _judge_steps(measure: str, turns: dict[str, list[list[Mark]]], target: float) -> Verdict:
    lengths = {name: [1000 * _step_seconds(t) for t in own] for name, own in turns.items()}
    waits = {name: [1000 * _wait_seconds(t) for t in own] for name, own in turns.items()}
    plain = show(measure, lengths, "ms")["hand-written"]
    show("Of that, from the backward pass to the update", waits, "ms")
    # The machine's speed drifts by more than the target, so turns are compared in pairs.
    ratios = [b / a for a, b in zip(lengths["hand-written"], lengths["traind"], strict=True)]
    (ratio,) = show("Turn by turn", {"traind over hand-written": ratios}, "times").values()
    return Verdict(measure, plain * ratio, "hand-written", plain, target, "ms")


def _take_turns(
    plain: Contender, ours: Contender, rounds: int, steps: int
) -> dict[str, list[list[Mark]]]:
    turns: dict[str, list[list[Mark]]] = defaultdict(list)
    for contender in (plain, ours):
        contender.connect()
        contender.steps(steps)
    daemon = find_daemon(str(ours.folder / "run"))
    assert daemon is not None
    for _ in range(12 * rounds):
        turns["hand-written"].append(plain.steps(steps + 1))
        done = threading.Event()

        def poll(done: threading.Event = done) -> None:
            while not done.wait(0.1):
                daemon.status()

        threading.Thread(target=poll, daemon=True).start()
        turns["traind"].append(ours.steps(steps + 1))
        done.set()
    return turns


def _rows_for_a_step(options: Options) -> int:
    """This takes several tries, since a GPU needs as long for few rows as for one."""
    rows = 2000
    with running(HandLoop(options, model("Small", width=256))) as plain:
        plain.connect()
        for _ in range(6):
            plain.steps(3, rows=rows)
            rows = round(rows * _STEP_SECONDS / _step_seconds(plain.steps(20)))
    return rows


def _step_seconds(marks: list[Mark]) -> float:
    """From update to update, since a turn's first forward pass finds a GPU with nothing queued."""
    ends = times(marks, "updated")
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def _wait_seconds(marks: list[Mark]) -> float:
    """The mean time from the last gradient to the update. A GPU idles for all of it, except while
    it computes the gradient's norm."""
    pairs = itertools.pairwise(marks)
    return statistics.fmean(after[1] - before[1] for before, after in pairs if after[0] == "update")


def recovery(options: Options) -> list[Verdict]:
    """Of two ranks on the CPU, and of one on a GPU, so that it needs no second GPU."""
    samples: dict[str, list[float]] = defaultdict(list)
    ranks, small = 2 if options.device == "cpu" else 1, model("Small")
    data = {"train": {"_target_": "benchmarks.workload.Tokens"}, "batch_size": ranks}
    with (
        running(HandLoop(options, small, torchrun_ranks=ranks)) as torchrun,
        running(Traind(options, small, cluster={"ranks_per_node": ranks}, data=data)) as ours,
    ):
        contenders = {TORCHRUN: torchrun, "traind": ours}
        for contender in contenders.values():
            contender.connect()
        for _ in range(options.rounds):
            for name, contender in contenders.items():
                contender.steps(_STEPS)
                samples[name].append(seconds_to_recover(contender, ranks - 1))
    medians = show("From kill -9 to the next finished step", samples)
    return [against_best("Recovery", medians, "traind", [TORCHRUN], 0.2)]


def script_recovery(options: Options) -> list[Verdict]:
    """Both times end when the script is about to take a step."""
    verdicts = []
    for size, state in {
        "small": model("Small"),
        "0.3 GB": model("Gpt2", width=256, depth=12),
    }.items():
        samples: dict[str, list[float]] = defaultdict(list)
        with running(Script(options, state, 0, is_attached=True)) as ours:
            ours.connect()
            for _ in range(options.rounds):
                with running(Script(options, state, 0, is_attached=False)) as plain:
                    marks = plain.connect()
                samples["its own set-up"].append(
                    times(marks, "gate")[0] - times(marks, "set-up")[0]
                )
                ours.steps(_SCRIPT_STEPS)
                victim = next(process for process in ours.family() if _is_rank(process, 0))
                killed_at = time.time()
                victim.kill()
                samples["traind"].append(times(ours.connect(), "gate")[0] - killed_at)
        medians = show(f"A script's recovery, {size}, from kill -9 to training", samples)
        verdicts.append(
            against_best(f"A script's recovery, {size}", medians, "traind", ["its own set-up"], 1.5)
        )
    return verdicts


def seconds_to_recover(contender: Contender, rank: int) -> float:
    """Kills that rank, and waits for the next finished step."""
    victim = next(process for process in contender.family() if _is_rank(process, rank))
    killed_at = time.time()
    victim.kill()
    contender.connect()
    return times(contender.steps(1), "updated")[-1] - killed_at


def _is_rank(process: psutil.Process, rank: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() == f"traind-rank-{rank}" or process.environ().get("RANK") == str(rank)
    return False


def goodput(options: Options) -> list[Verdict]:
    """The daemon's own account of the starter model, from its first step on."""
    with running(Contender(options)) as starter:
        command = [sys.executable, "-m", "traind"]
        subprocess.run([*command, "init", starter.folder / "s"], check=True, capture_output=True)
        overrides = ["train.epochs=999", "train.threads=1", f"train.device={options.device}"]
        starter.start(*command, "run", starter.folder / "s" / "run.yaml", "api.port=0", *overrides)
        client = traind.Client(starter.folder / "s" / "runs" / "run")

        def is_training() -> bool:
            with contextlib.suppress(traind.TraindError):
                return client.status().step > 0
            return False

        starter.wait_for(is_training)
        shares = []
        for _ in range(options.rounds):
            before = client.status()
            os.kill(before.workers[0].pid, 9)
            time.sleep(_KILL_SECONDS)
            after = client.status().goodput
            useful = after.useful_seconds - before.goodput.useful_seconds
            shares.append(100 * useful / (after.wall_seconds - before.goodput.wall_seconds))
    show(f"Goodput with a kill every {_KILL_SECONDS} s", {"traind": shares}, "%")
    return [Verdict("Goodput", statistics.fmean(shares), "all", 100, 0.95, "%", at_least=True)]
