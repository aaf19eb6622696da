"""The status of a run that this daemon leads."""

from traind.daemon.lead.run import Run
from traind.daemon.records.status import NodeRecord, Rates, Status, Worker, status_of


def live_status(run: Run) -> Status:
    totals = run.lifecycle.goodput.totals()
    status = status_of(
        run.records,
        run.lifecycle.state,
        run.training.progress,
        run.lifecycle.restarts,
        totals,
        run.lifecycle.last_error,
    )
    roster = run.roster
    hosts = [member.name for member in roster.active for _ in range(member.ranks)]
    status.workers = [
        Worker(rank=rank, host=hosts[rank], pid=pid)
        for rank, pid in sorted(run.training.workers.items())
    ]
    status.nodes = [
        NodeRecord(
            name=m.name,
            leads=m is roster.own,
            trains=bool(run.training.workers) and m in roster.active,
        )
        for m in roster.members
    ]
    if run.lifecycle.state == "running" and (rates := run.training.throughput.rates()):
        status.throughput = Rates(steps_per_second=rates[0], samples_per_second=rates[1])
        if run.training.progress.total_steps:
            status.eta_seconds = (
                max(0, run.training.progress.total_steps - run.training.progress.step) / rates[0]
            )
    return status
