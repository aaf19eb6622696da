"""What a checkpoint and a restore of GPT-2 small with AdamW cost."""

import contextlib
import itertools
import os
import shutil
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender, HandLoop, Mark, Options, Traind, model, running, times
from benchmarks.report import Samples, Verdict, against_best, show

ASYNC_PEERS = ("torchsnapshot", "DCP, thread", "DCP, process")
PEERS = ("torch.save", *ASYNC_PEERS)
OURS, OURS_WEIGHTS = "traind", "traind, weights overlapped"
CONSTANT_GB = 0.3
"""What the daemon, the fork server, the launcher and the writer may take."""
GPT2 = model("Gpt2")
# A trial is a step to wake up, steps with no checkpoint, then the checkpoint and steps beside it.
BEFORE, AFTER = 4, 4


def checkpoints(options: Options) -> list[Verdict]:
    """Each overlap has its own turns with the peers: two daemons at once take 5 GB more."""
    samples = turns(options, GPT2, OURS, "optimizer", (*PEERS, "limit"))
    blocked = show("The loop is blocked", samples["blocked"])
    added = show("Wall time added", samples["added"])
    durable = show("Request to durable", samples["durable"])
    cpu = show("CPU time", samples["cpu"])
    samples = turns(options, GPT2, OURS_WEIGHTS, "weights", PEERS)
    overlapped = show("The loop is blocked", samples["blocked"])
    return [
        against_best("Blocked", blocked, OURS, PEERS, 0.3),
        against_best("Blocked, weights overlapped", overlapped, OURS_WEIGHTS, PEERS, 0.1),
        against_best("Wall time added", added, OURS, PEERS, 0.5),
        against_best("Request to durable", durable, OURS, ["limit"], 1.2),
        against_best("Request to durable, against peers", durable, OURS, PEERS, 1),
        against_best("CPU time", cpu, OURS, ASYNC_PEERS, 0.4),
    ]


def turns(
    options: Options, state: dict[str, Any], label: str, overlap: str, others: Sequence[str]
) -> dict[str, Samples]:
    """The first trials are left out: they fault in buffers and start processes."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    policy = {"every_steps": BEFORE + AFTER, "keep_last": 1, "overlap": overlap}
    with (
        running(HandLoop(options, state)) as peers,
        running(Traind(options, state, checkpoint=policy, recovery={"snapshot_share": 0})) as ours,
    ):
        for contender in (peers, ours):
            contender.connect()
            contender.steps(AFTER)
        _trial(label, ours)  # it has two buffers
        for number in range(-1, options.rounds):
            for name in (*others, label):
                os.sync()
                for measure, value in _trial(name, ours if name == label else peers).items():
                    samples[measure][name] += [value] if number >= 0 else []
                shutil.rmtree(peers.folder / name, ignore_errors=True)
    return dict(samples)


def _trial(name: str, contender: HandLoop | Traind) -> dict[str, float]:
    cpu_before = contender.cpu_seconds()
    marks = contender.steps(BEFORE + AFTER, save=name, save_after=BEFORE)
    durable_at = contender.durable_at()
    in_thread = marks[-1][2] - marks[0][2]
    elsewhere = contender.cpu_seconds() - cpu_before - in_thread
    updated = times(marks, "updated")
    usual = statistics.median(b - a for a, b in itertools.pairwise(updated[:BEFORE]))
    return {
        "blocked": _extra_gap(marks, cpu=False),
        "added": updated[-1] - updated[BEFORE - 1] - AFTER * usual,
        "durable": durable_at - updated[BEFORE - 1],
        "cpu": elsewhere + _extra_gap(marks, cpu=True),
    }


def _extra_gap(marks: list[Mark], cpu: bool) -> float:
    """How much longer than usual the step after the checkpoint spent outside passes and update."""
    gaps: list[float] = []
    for before, after in itertools.pairwise(marks):
        seconds = after[2] - before[2] if cpu else after[1] - before[1]
        if before[0] == "updated" and after[0] == "forward":
            gaps.append(seconds)
        elif after[0] == "update" and gaps:
            gaps[-1] += seconds
    return gaps.pop(BEFORE - 1) - statistics.median(gaps)


def restores(options: Options) -> list[Verdict]:
    """traind's is that of new ranks in a real daemon, once they have built the job."""
    samples: dict[bool, dict[str, list[float]]] = {
        True: defaultdict(list),
        False: defaultdict(list),
    }
    hooks = [{"_target_": "benchmarks.workload.RestoreTimer"}]
    with (
        running(HandLoop(options, GPT2)) as peers,
        running(Traind(options, GPT2, hooks=hooks, checkpoint={"every_steps": 1})) as ours,
    ):
        for contender in (peers, ours):
            contender.connect()
        for name in ("DCP, thread", "limit"):
            peers.steps(1, save=name, save_after=1)
            peers.durable_at()
        ours.steps(1)
        ours.durable_at()
        for _ in range(options.rounds):
            for warm in (True, False):
                (ours.folder / "warm").touch() if warm else (ours.folder / "warm").unlink()
                ours.client.rollback(ours.client.checkpoints()[0].id)
                samples[warm][OURS].append(_restore_seconds(ours.connect()))
                name, label = ("DCP, thread", "DCP") if warm else ("limit", "a raw read")
                marks = peers.steps(0, restore=name, warm=warm)
                samples[warm][label].append(_restore_seconds(marks))
    hot, cold = show("Restore, warm cache", samples[True]), show("Restore, cold", samples[False])
    return [
        against_best("Restore, warm", hot, OURS, ["DCP"], 0.5),
        against_best("Restore, cold", cold, OURS, ["a raw read"], 1.2),
    ]


def _restore_seconds(marks: list[Mark]) -> float:
    return times(marks, "restored")[0] - times(marks, "restore")[0]


def scaling(options: Options) -> list[Verdict]:
    """Request to durable, for states of frozen weights of which some or all change."""
    states = {
        "0.3 GB": (100, 300, 100),
        "3 GB": (100, 3000, 100),
        "1,000 tensors": (1000, 300, 1000),
        "10,000 tensors": (10_000, 300, 10_000),
        "1.49 GB, all changed": (400, 1490, 400),
        "1.49 GB, 1% changed": (400, 1490, 4),
    }
    samples: dict[str, list[float]] = defaultdict(list)
    names = list(states)
    for pair in zip(names[::2], names[1::2], strict=True):
        with contextlib.ExitStack() as stack:
            runs = {
                name: stack.enter_context(running(_ballasted(options, *states[name])))
                for name in pair
            }
            for run in runs.values():
                run.connect()
            for number in range(-3, options.rounds):
                for name, run in runs.items():
                    os.sync()
                    requested = times(run.steps(1), "updated")[0]
                    seconds = run.durable_at() - requested
                    samples[name] += [seconds] if number >= 0 else []
    medians = show("Request to durable", samples)
    return [
        against_best("Ten times the bytes", medians, names[1], names[:1], 11),
        against_best("Ten times the tensors", medians, names[3], names[2:3], 11),
        against_best("99% frozen", medians, names[5], names[4:5], 0.25),
    ]


def _ballasted(options: Options, tensors: int, megabytes: int, changing: int) -> Traind:
    state = model("Small", tensors=tensors, megabytes=megabytes, changing=changing)
    return Traind(options, state, checkpoint={"every_steps": 1, "keep_last": 2})


def memory(options: Options) -> list[Verdict]:
    """A snapshot at every one of 200 steps, and a checkpoint at every twentieth."""
    often: dict[str, Any] = {
        "checkpoint": {"every_steps": 20, "keep_last": 1},
        "recovery": {"snapshot_share": 1},
    }
    samples: dict[str, list[float]] = defaultdict(list)
    with running(HandLoop(options, GPT2)) as plain, running(Traind(options, GPT2, **often)) as ours:
        for contender in (plain, ours):
            contender.connect()
        for number in range(10):
            plain.steps(2)
            ours.steps(20)
            ours.durable_at()
            extra = _gigabytes(ours) - _gigabytes(plain)
            samples["first 100 snapshots" if number < 5 else "last 100 snapshots"].append(extra)
        state = ours.client.checkpoints()[0].bytes / 1e9
    first, last = show("Memory beyond a hand-written loop's", samples, "GB").values()
    return [
        Verdict(
            f"Extra memory, less {CONSTANT_GB} GB", last - CONSTANT_GB, "state", state, 2.1, "GB"
        ),
        Verdict("Extra memory, later", last, "earlier", first, 1.02, "GB"),
    ]


def _gigabytes(contender: Contender) -> float:
    """Private memory, shared pages counted once, and each buffer whole."""
    total, buffers = 0, {}
    for process in contender.family():
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        total += 1024 * int(rollup.split("Pss_Anon:")[1].split()[0])
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "memfd:" in str(link.readlink()):
                    buffers[link.stat().st_ino] = 512 * link.stat().st_blocks
    return (total + sum(buffers.values())) / 1e9
