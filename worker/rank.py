"""The life of a rank's process: join the group, build, restore, train, report the end."""

import atexit
import faulthandler
import gc
import os
import signal
import sys
import threading
from typing import NoReturn

import torch._dynamo

from traind.core import process
from traind.core.channel import Channel
from traind.core.messages import Compiling, Done, Failed, Launch, RankFiles, Ready, Started
from traind.worker.session import Control, Exit
from traind.worker.failures import describe_failure
from traind.worker.group import join_group
from traind.trainer.loop import train
from traind.worker.platform import set_up_process
from traind.trainer.build.resume import start_job
from traind.state.restore import open_saved
from traind.state.staging import Stager


def run_rank(
    launch: Launch, files: RankFiles, node_files: list[RankFiles], listener: int | None
) -> NoReturn:
    process.set_name(f"traind-rank-{os.environ['RANK']}")
    channel = Channel(files.channel)
    signals: list[signal.Signals] = []
    for stream in (sys.stdout, sys.stderr):
        os.dup2(files.output, stream.fileno())
    faulthandler.enable(files.stacks)
    faulthandler.register(process.STACK_DUMP_SIGNAL, files.stacks)
    process.on_preemption(signals.append)
    os.register_at_fork(after_in_child=lambda: _leave_rank(channel))
    atexit._clear()
    channel.send(Started(os.getpid()))
    try:
        _train(launch, files, node_files, listener, channel, signals)
        # Let the user's own files and loggers finish, as at the end of a script.
        atexit._run_exitfuncs()
        gc.collect()
        report: Done | Failed = Done()
    except BaseException as error:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a data loader's handler raises anywhere
        report = describe_failure(error, launch.config)
    sys.stdout.flush()
    channel.send(report)
    # The daemon ends all ranks together. One that left early would break the others' collectives,
    # and their errors would bury its own.
    while True:
        threading.Event().wait()


def _train(
    launch: Launch,
    files: RankFiles,
    node_files: list[RankFiles],
    listener: int | None,
    channel: Channel,
    signals: list[signal.Signals],
) -> None:
    config, plan = launch.config, launch.plan
    device = set_up_process(config, int(os.environ["LOCAL_RANK"]), plan.device)
    _report_compiling(channel)
    group = join_group(launch, listener, device)
    saved = open_saved(launch, node_files, group)
    job, notes = start_job(config, group, device, saved, plan.accept_changes, plan.accepted)
    del saved  # and with it the process that read an object store
    control = Control(channel, job, Stager(job, files.buffers), signals, plan)
    group.exchange(None)
    control.report(Ready(job.progress, notes, job.origin))
    try:
        train(job, control)
    except Exit:
        job.copier.finish()
        group.exchange(None)  # once one rank is done, the others have only moments left
        job.data.train.close()
    finally:
        job.copier.finish()  # also after an error: the last snapshot is from before it


def _report_compiling(channel: Channel) -> None:
    """Whoever calls `torch.compile`, its work may take as long as a start-up."""
    rank = os.getpid()

    def report(has_begun: bool) -> None:
        if os.getpid() == rank:  # and not a loader worker
            channel.send(Compiling(has_begun))

    torch._dynamo.on_compile_start(lambda _: report(True))
    torch._dynamo.on_compile_end(lambda _: report(False))


def _leave_rank(channel: Channel) -> None:
    """A process that the user's code forks is no rank: it has to die when its pool says so."""
    channel.close()
    for number in process.PREEMPTION_SIGNALS:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
