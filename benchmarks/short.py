"""The parts that `make gpu-check` has time for. They use one rank, and one state throughout."""

from collections import defaultdict
from typing import Any

from benchmarks import looping, saving
from benchmarks.contenders import HandLoop, Options, Traind, model, running
from benchmarks.report import Verdict, against_best, show

_PEERS = ("DCP, thread", "DCP, process")
_STEPS = 3


def _transformer(options: Options) -> dict[str, Any]:
    """With AdamW it has 3 GB of state on a GPU, and 0.1 GB on the CPU."""
    if options.device == "cuda":
        return model("Gpt2", width=1024, depth=16, rows=64)
    return model("Gpt2", width=128, depth=4)


def short_checkpoints(options: Options) -> list[Verdict]:
    samples = saving.turns(options, _transformer(options), "traind", "optimizer", _PEERS)
    blocked = show("The loop is blocked", samples["blocked"])
    added = show("Wall time added", samples["added"])
    durable = show("Request to durable", samples["durable"])
    return [
        against_best("Blocked", blocked, "traind", _PEERS, 0.3),
        against_best("Wall time added", added, "traind", _PEERS, 0.5),
        against_best("Request to durable, against peers", durable, "traind", _PEERS, 1),
    ]


def short_steps(options: Options) -> list[Verdict]:
    return looping.compare_steps(options, "A transformer's step", _transformer(options), _STEPS)


def short_recovery(options: Options) -> list[Verdict]:
    """Both contenders have saved the whole state before the first kill, and so must restore it."""
    samples: dict[str, list[float]] = defaultdict(list)
    state = _transformer(options)
    with (
        running(HandLoop(options, state, torchrun_ranks=1)) as torchrun,
        running(Traind(options, state, checkpoint={"every_steps": _STEPS})) as ours,
    ):
        contenders = {looping.TORCHRUN: torchrun, "traind": ours}
        for contender in contenders.values():
            contender.connect()
            contender.steps(_STEPS)
        ours.durable_at()
        gigabytes = ours.client.checkpoints()[0].bytes / 1e9
        for _ in range(options.rounds):
            for name, contender in contenders.items():
                samples[name].append(looping.seconds_to_recover(contender, rank=0))
    measure = f"Recovery of {gigabytes:.2g} GB"
    medians = show(f"{measure}, from kill -9 to the next finished step", samples)
    return [against_best(measure, medians, "traind", [looping.TORCHRUN], 0.2)]
