"""The status of a run that this daemon leads."""

from traind.daemon.lead.run import Run
from traind.daemon.records.status import NodeRecord, Rates, Status, Worker, status_of


def live_status(run: Run) -> Status:
    totals = run.goodput.totals()
    status = status_of(run.records, run.state, run.progress, run.restarts, totals, run.last_error)
    roster = run.roster
    hosts = [member.name for member in roster.active for _ in range(member.ranks)]
    status.workers = [
        Worker(rank=rank, host=hosts[rank], pid=pid) for rank, pid in sorted(run.workers.items())
    ]
    status.nodes = [
        NodeRecord(
            name=m.name, leads=m is roster.own, trains=bool(run.workers) and m in roster.active
        )
        for m in roster.members
    ]
    if run.state == "running" and (rates := run.throughput.rates()):
        status.throughput = Rates(steps_per_second=rates[0], samples_per_second=rates[1])
        if run.progress.total_steps:
            status.eta_seconds = max(0, run.progress.total_steps - run.progress.step) / rates[0]
    return status
