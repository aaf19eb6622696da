"""What the command line does with a job short of training it: check, evaluate, report."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from traind.core.config.loading import Config
from traind.core.errors import TraindError
from traind.core.progress import Progress
from traind.state.export import EVALUATED
from traind.state.memory import Reserve
from traind.state.registry import FORMS
from traind.state.restore import SavedCheckpoint
from traind.trainer.build.data import build_data
from traind.trainer.build.job import build_job, run_values
from traind.trainer.build.pretrained.init import Init
from traind.trainer.build.resume import load_state, start_job
from traind.trainer.evaluation import evaluate
from traind.trainer.job import Job
from traind.worker.group import Group
from traind.worker.platform import set_up_process
from traind.worker.tracebacks import summary, user_traceback

_FOR_TRAINING_ONLY = ("optimizer", "scheduler", "scaler", "data", "epoch_means", "modes")


@contextlib.contextmanager
def users_errors(config: Config) -> Iterator[None]:
    try:
        yield
    except TraindError:
        raise
    except Exception as error:
        if (trace := user_traceback(error)) is None:
            raise
        raise config.source.error((), f"{summary(error)}\n{trace.rstrip()}") from None


def _start(config: Config) -> Job:
    job, notes = start_job(config, Group(), set_up_process(config, 0), None, accept_changes=False)
    for note in notes:
        print(f"warning: {note}")
    return job


def check_job(config: Config) -> dict[str, int]:
    """Returns the values of `${total_steps}` and `${steps_per_epoch}`."""
    cluster = config.settings.cluster
    if cluster.strategy == "fsdp" and cluster.meta_init:  # it may not fit one process
        device = set_up_process(config, 0)
        data = build_data(config, Group(), device)
        job = build_job(config, Group(), device, data, Progress(), hollow=True)
    else:
        job = _start(config)
    job.data.train.sample()
    return run_values(job.data, job.progress)


def evaluate_job(
    config: Config, saved: SavedCheckpoint | None, splits: list[str]
) -> dict[str, float]:
    """With no checkpoint, the weights are those of `init_from`. No optimizer is built."""
    group, device = Group(), set_up_process(config, 0)
    data = build_data(config, group, device)
    build = functools.partial(build_job, config, group, device, data, for_training=False)
    if saved:
        job = build(copy.deepcopy(saved.progress))
        job.begin(splits[0])
        wanted = {n for n in job.registry.names if n.partition(".")[0] not in _FOR_TRAINING_ONLY}
        to = job.registry.destinations(Reserve(), device)
        state = saved.load_components({*wanted, FORMS} & saved.components, to=to)
        if EVALUATED in saved.components:
            state["model"] = saved.load_components([EVALUATED])[EVALUATED]
        new_hooks = job.hooks.states.keys() - saved.components
        load_state(job, state, saved.origin, anew=(job.registry.names - wanted) | new_hooks)
    else:
        notes: list[str] = []
        init = Init(config, group, notes)
        job = build(Progress(), init.load_weights)
        job.begin(splits[0])
        print(*notes, sep="\n", end="\n" if notes else "")
    metrics: dict[str, float] = {}
    job.hooks.take_logged()
    for split in splits:
        metrics |= evaluate(job, split) | job.hooks.take_logged()
    return metrics


@dataclass(frozen=True)
class ModuleReport:
    name: str
    trainable: int
    frozen: int


@dataclass(frozen=True)
class ModelReport:
    """What `traind report` shows. Its members are public, as those of `--json`."""

    modules: list[ModuleReport]
    trainable: int
    frozen: int
    samples: int
    """The size of the micro-batch that the operations and the memory were measured on."""
    forward_flops: int
    backward_flops: int
    state_bytes: int
    host_bytes: int
    device_bytes: int | None


def report_job(config: Config, depth: int) -> ModelReport:
    job = _start(config)
    counts: dict[str, Counter[bool]] = {}
    for name, parameter in job.task.model.named_parameters():
        module = ".".join(name.split(".")[:-1][:depth]) or "(own)"
        counts.setdefault(module, Counter())[parameter.requires_grad] += parameter.numel()
    batch, forward, backward = job.data.train.sample(), 0, 0
    for step in job.task.steps.train.values():
        with FlopCounterMode(display=False) as counter:
            loss = job.task(step, batch).returned[step.loss]
            so_far = counter.get_total_flops()
            loss.backward()
        forward, backward = forward + so_far, backward + counter.get_total_flops() - so_far
    total = sum(counts.values(), Counter[bool]())
    return ModelReport(
        modules=[ModuleReport(name, count[True], count[False]) for name, count in counts.items()],
        trainable=total[True],
        frozen=total[False],
        samples=batch.size,
        forward_flops=forward,
        backward_flops=backward,
        state_bytes=sum(t.nbytes for t in (*job.task.parameters(), *job.task.buffers())),
        host_bytes=psutil.Process().memory_info().rss,
        device_bytes=torch.cuda.max_memory_allocated() if job.device.type == "cuda" else None,
    )
