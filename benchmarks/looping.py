"""What the loop costs, and how quickly it comes back."""

import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict

import psutil

import traind
from benchmarks.contenders import Contender, HandLoop, Options, Traind, model, running, times
from benchmarks.report import Verdict, against_best, show
from traind.api.connection import find_daemon

_STEP_SECONDS, _STEPS = 0.010, 50
_KILL_SECONDS = 30


def overhead(options: Options) -> list[Verdict]:
    """With traind's defaults, snapshots in memory included."""
    sized = model("Small", width=256, rows=_rows_for_a_step(options))
    samples: dict[str, list[float]] = defaultdict(list)
    with running(HandLoop(options, sized)) as plain, running(Traind(options, sized)) as ours:
        contenders = {"hand-written": plain, "traind": ours}
        for contender in contenders.values():
            contender.connect()
            contender.steps(_STEPS)
        daemon = find_daemon(str(ours.folder / "run"))
        assert daemon is not None
        for _ in range(12 * options.rounds):
            samples["hand-written"].append(_step_seconds(plain) * 1000)
            done = threading.Event()

            def poll(done: threading.Event = done) -> None:
                while not done.wait(0.1):
                    daemon.status()

            threading.Thread(target=poll).start()
            samples["traind"].append(_step_seconds(ours) * 1000)
            done.set()
    medians = show("A step", samples, "ms")
    # The machine's speed drifts by more than the target, so turns are compared in pairs.
    ratios = [b / a for a, b in zip(*samples.values(), strict=True)]
    ratio = show("A step, turn by turn", {"traind over hand-written": ratios}, "times")
    plain_step = medians["hand-written"]
    ours_step = plain_step * ratio["traind over hand-written"]
    return [Verdict("A step", ours_step, "hand-written", plain_step, 1.03, "ms")]


def _rows_for_a_step(options: Options) -> int:
    with running(HandLoop(options, model("Small", width=256, rows=2000))) as plain:
        plain.connect()
        _step_seconds(plain)
        return round(2000 * _STEP_SECONDS / _step_seconds(plain))


def _step_seconds(contender: Contender) -> float:
    starts = times(contender.steps(_STEPS + 1), "forward")
    return (starts[-1] - starts[0]) / _STEPS


def recovery(options: Options) -> list[Verdict]:
    samples: dict[str, list[float]] = defaultdict(list)
    data = {"train": {"_target_": "benchmarks.workload.Tokens"}, "batch_size": 2}
    with (
        running(HandLoop(options, model("Small"), torchrun=True)) as torchrun,
        running(Traind(options, model("Small"), cluster={"ranks_per_node": 2}, data=data)) as ours,
    ):
        contenders = {"torchrun with DCP": torchrun, "traind": ours}
        for contender in contenders.values():
            contender.connect()
        for _ in range(options.rounds):
            for name, contender in contenders.items():
                contender.steps(_STEPS)
                killed_at = time.time()
                _second_rank(contender).kill()
                contender.connect()
                samples[name].append(times(contender.steps(1), "updated")[-1] - killed_at)
    medians = show("From kill -9 to the next finished step", samples)
    return [against_best("Recovery", medians, "traind", ["torchrun with DCP"], 0.2)]


def _second_rank(contender: Contender) -> psutil.Process:
    return next(
        process
        for process in contender.family()
        if process.name() == "traind-rank-1" or process.environ().get("RANK") == "1"
    )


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
