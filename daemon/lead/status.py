"""The status of a run that this daemon leads."""

from traind.daemon.lead.run import Run
from traind.daemon.records.status import NodeRecord, Rates, Status, Worker, status_of


def live_status(run: Run) -> Status:
    lifecycle, training, roster = run.lifecycle, run.training, run.roster
    progress, totals, error = training.progress, lifecycle.goodput.totals(), lifecycle.last_error
    status = status_of(run.records, lifecycle.state, progress, lifecycle.restarts, totals, error)
    status.workers = [
        Worker(rank=rank, host=roster.host_of(rank).name, pid=pid)
        for rank, pid in sorted(training.workers.items())
    ]
    at_work = roster.active if training.workers else []
    status.nodes = [
        NodeRecord(name=member.name, leads=member is roster.own, trains=member in at_work)
        for member in roster.members
    ]
    if lifecycle.state == "running" and (rates := training.throughput.rates()):
        status.throughput = Rates(steps_per_second=rates[0], samples_per_second=rates[1])
        if progress.total_steps:
            status.eta_seconds = max(0, progress.total_steps - progress.step) / rates[0]
    return status
